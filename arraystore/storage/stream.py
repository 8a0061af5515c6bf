"""An open file of any back end as a Python file object, for libraries that read only those."""

import io

from arraystore.storage.file import Buffer, File


class FileStream(io.RawIOBase):
    """A subclass may override `read_at` to say where the bytes come from."""

    def __init__(self, file: File) -> None:
        self.file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self.file.size)[whence] + offset
        return self._at

    def read_at(self, offset: int, size: int) -> bytes:
        return self.file.read_some(offset, size)

    def readinto(self, buffer: Buffer) -> int:
        into = memoryview(buffer).cast("B")
        data = self.read_at(self._at, len(into))
        into[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.file.size - self._at)) or b""
