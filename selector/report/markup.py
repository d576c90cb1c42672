"""Sections and tables of HTML. Text is escaped unless it is marked as `Html`."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup in which all text has been escaped already."""


def section(title: str, note: str, body: str = "", kind: str = "") -> str:
    """`body` is markup."""
    return (
        f'\n<section class="{kind}"><h2>{escape(title)}</h2><p>{escape(note)}</p>{body}</section>'
    )


def table(header: Sequence[str], rows: Iterable[Iterable[str]], kind: str = "") -> str:
    """Each cell carries its column's title, which a narrow screen shows beside it."""

    def cell(title: str, content: str) -> str:
        inner = content if isinstance(content, Html) else escape(content)
        return f'<td data-column="{escape(title)}">{inner}</td>'

    titles = "".join(f"<th>{escape(title)}</th>" for title in header)
    body = "".join(f"<tr>{''.join(map(cell, header, row))}</tr>" for row in rows)
    return f'<table class="{kind}"><thead><tr>{titles}</tr></thead><tbody>{body}</tbody></table>'
