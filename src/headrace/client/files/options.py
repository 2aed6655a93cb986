"""What a user can say about a file that does not say it itself."""

from dataclasses import dataclass

from headrace.errors import ConfigError

_CHOICES = {
    "format": ("csv", "json", "jsonl"),
    "dates": ("dmy", "mdy", "ymd", "serial"),
    "decimal": (".", ","),
}


@dataclass(frozen=True)
class FileOptions:
    """The options of `publish` with the same names. None leaves the matter to the file."""

    format: str | None = None
    separator: str | None = None
    encoding: str | None = None
    dates: str | None = None
    decimal: str | None = None
    items: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ConfigError(f"--{name} takes {' or '.join(map(repr, choices))}, not {value!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(
                f"--separator takes one character, such as ';', or 'tab', not {self.separator!r}."
            )
        try:
            "".encode(self.codec)
        except (LookupError, ValueError):
            raise ConfigError(
                f"--encoding takes a text encoding, such as cp1252 or utf-16, not {self.encoding!r}."
            ) from None

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("tab", r"\t") else self.separator

    @property
    def codec(self) -> str:
        return self.encoding or "utf-8-sig"
