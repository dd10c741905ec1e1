"""Gives the product a wall clock that a test can set. Its monotonic clock stays true."""

_SITE = """
import pathlib, time
_true, _shift = time.time, pathlib.Path(__file__).with_name("shift")
time.time = lambda: _true() + float(_shift.read_text())
"""


class WrongClock:
    def __init__(self, folder):
        self._folder, self.env = folder, {"PYTHONPATH": str(folder)}
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITE)
        self.shift(0)

    def shift(self, seconds):
        (self._folder / "draft").write_text(str(seconds))
        (self._folder / "draft").replace(self._folder / "shift")
