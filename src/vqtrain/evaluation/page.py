"""The parts of a self-contained HTML page. All text is escaped."""

import base64
from html import escape

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1010px; margin: 2em auto; padding: 0 1em; color: #222 }
h2 { margin: 1.6em 0 .3em; border-bottom: 1px solid #ddd } img { max-width: 100% } video { width: 256px; margin: 4px }
td, th { padding: .15em 1.5em .15em 0; text-align: left } pre { overflow-x: auto; font-size: 13px }
.warning { background: #fff3cd; border-left: 4px solid #d9a400; padding: .5em 1em }
.remark { border-left: 4px solid #ddd; padding: 0 1em; margin: .5em 0 }
"""


def embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def image(description: str, png: bytes) -> str:
    return f'<img alt="{escape(description)}" src="{embedded("image/png", png)}">'


def remark(text: str, is_warning: bool) -> str:
    return f'<p class="{"warning" if is_warning else "remark"}">{escape(text)}</p>'


def table(rows: list[list[str]]) -> str:
    tags = ["th"] + ["td"] * len(rows)
    cells = ["".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=False)]
    return f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"


def document(title: str, parts: list[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts])
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>\n{body}</html>\n'.encode(errors="replace")
