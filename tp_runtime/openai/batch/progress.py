"""Which lines are finished and which ids have been seen, kept on disk so that memory does not grow with the job."""

from __future__ import annotations

import sqlite3


class Progress:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, which vanishes even after a kill
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE finished (line INTEGER PRIMARY KEY);"
            "CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;"
        )

    def finish(self, line: int) -> bool:
        """False if it was finished already."""
        return self._database.execute("INSERT OR IGNORE INTO finished VALUES (?)", (line,)).rowcount == 1

    def is_finished(self, line: int) -> bool:
        return self._database.execute("SELECT 1 FROM finished WHERE line = ?", (line,)).fetchone() is not None

    def claim(self, custom_id: str, line: int) -> int:
        """The line that owns the id: the first to have claimed it."""
        key = custom_id.encode()
        self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, line))
        return self._database.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()[0]

    def close(self) -> None:
        self._database.close()
