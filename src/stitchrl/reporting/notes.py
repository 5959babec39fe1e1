"""What a page says that it lacks."""

from stitchrl.console import stderr


class Notes(list[str]):
    def add(self, note: str, cause: Exception | None = None) -> None:
        """An error can quote a path or a cell, so it goes to the terminal alone."""
        if note not in self:
            self.append(note)
            if cause:
                stderr.print(f"{note} {cause}", style="yellow")
