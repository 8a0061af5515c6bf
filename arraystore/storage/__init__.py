"""Where bytes live: files, locks, system calls, and publishing under a final name."""
