"""An overlay behaves as a copy of the file would, and leaves the file alone."""

import io

from hypothesis import given
from hypothesis import strategies as st

from arraystore.storage.backends import local
from arraystore.storage.overlay import PAGE, Overlay

offsets = st.integers(0, 5 * PAGE) | st.sampled_from([0, PAGE - 1, PAGE, 3 * PAGE])


@given(size=offsets, steps=st.lists(st.tuples(offsets, st.none() | offsets), max_size=6))
def test_writes_and_cuts_give_what_they_give_in_memory(tmp_path_factory, size, steps):
    folder = local(str(tmp_path_factory.mktemp("overlay")))
    original = (bytes(range(1, 252)) * 400)[:size]
    (folder / "file").create(original)
    (folder / "draft").create()
    model = io.BytesIO(original)
    overlay = Overlay((folder / "file").open(), folder / "draft", folder / "pages")
    for number, (offset, count) in enumerate(steps):
        if count is None:
            model = io.BytesIO(model.getvalue()[:offset].ljust(offset, b"\0"))
            overlay.truncate(offset)
            continue
        for file in (model, overlay):
            file.seek(offset)
            file.write(bytes([255 - number]) * (count + 1))
    want = model.getvalue()
    overlay.seek(0)
    assert overlay.read(len(want)) == want
    (folder / "file").clone(folder / "clone")
    overlay.apply_to(folder / "clone")
    overlay.complete()
    for name, expected in {"clone": want, "draft": want, "file": original}.items():
        assert (folder / name).open().read_some(0, 20 * PAGE) == expected
