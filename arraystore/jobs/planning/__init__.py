"""Plan a copy before anything is written: blocks, memory, disk and rechunking."""
