"""One line for each event: JSON for machines, or text on a terminal."""

import datetime
import json
import logging
import sys

from .settings import Settings

_LOGGER = logging.getLogger("kernelpick")


def event(name: str, level: int = logging.INFO, **fields: object) -> None:
    _LOGGER.log(level, name, extra={"fields": fields}, exc_info=level >= logging.ERROR or None)


def configure(settings: Settings) -> None:
    as_text = (
        sys.stderr.isatty() if settings.log_format == "auto" else settings.log_format == "text"
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_text))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _LOGGER.setLevel(settings.log_level.upper())


class _Formatter(logging.Formatter):
    def __init__(self, as_text: bool) -> None:
        super().__init__()
        self._as_text = as_text

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = getattr(record, "fields", {})
        error = record.exc_info and record.exc_info[0] and self.formatException(record.exc_info)
        if self._as_text:
            pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
            line = " ".join((f"{time.astimezone():%X}", record.getMessage().strip(), *pairs))
            return f"{line}\n{error}" if error else line
        head = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage().strip(),
            "pid": record.process,
        }
        return json.dumps(head | fields | ({"traceback": error} if error else {}), default=str)
