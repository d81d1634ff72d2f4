"""The parts of a self-contained HTML page. All text is escaped."""

import base64
from html import escape

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1010px; margin: 1.5em auto; padding: 0 1em; color: #222;
  overflow-wrap: anywhere }
h1 { font-size: 1.4em } h2 { margin: 1.6em 0 .3em; border-bottom: 1px solid #ddd }
img, video { max-width: 100% } video.small { width: 256px; margin: 4px }
td, th { padding: .15em 1.2em .15em 0; text-align: left; overflow-wrap: normal }
pre { overflow-x: auto; font-size: 13px }
.wide { overflow-x: auto; margin: 1em 0 } .wide img { max-width: none } .wide td:first-child { min-width: 9em }
.warning { background: #fff3cd; border-left: 4px solid #d9a400; padding: .5em 1em }
.remark { border-left: 4px solid #ddd; padding: 0 1em; margin: .5em 0 }
.verdict { border-left: 6px solid; padding: .6em 1em } .verdict h2 { margin: 0; border: 0 }
.verdict ol { padding-left: 1.2em } .verdict p { margin: .4em 0 0 }
.ready { background: #e3f4e6; border-color: #2e8540 } .try { background: #fff3cd; border-color: #d9a400 }
.not { background: #fde7e7; border-color: #c62828 }
"""


def embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def image(description: str, png: bytes) -> str:
    return f'<img alt="{escape(description)}" src="{embedded("image/png", png)}">'


def strip(description: str, png: bytes) -> str:
    """A wide image, which scrolls on a phone instead of shrinking."""
    return f'<div class="wide">{image(description, png)}</div>'


def tiles(plots: list[tuple[str, bytes]]) -> str:
    return f"<div>{''.join(image(*plot) for plot in plots)}</div>"


def video(content: bytes, attributes: str) -> str:
    return f'<video controls loop muted playsinline {attributes} src="{embedded("video/mp4", content)}"></video>'


def section(title: str, caption: str, *parts: str) -> str:
    return f"<h2>{escape(title)}</h2><p>{escape(caption)}</p>{''.join(parts)}"


def bullets(texts: list[str], tag: str = "ul") -> str:
    return f"<{tag}>{''.join(f'<li>{escape(text)}</li>' for text in texts)}</{tag}>" if texts else ""


def remark(text: str, is_warning: bool) -> str:
    return f'<p class="{"warning" if is_warning else "remark"}">{escape(text)}</p>'


def table(rows: list[list[str]]) -> str:
    tags = ["th"] + ["td"] * len(rows)
    cells = ["".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=False)]
    return f'<div class="wide"><table><tr>{"</tr><tr>".join(cells)}</tr></table></div>'


def document(title: str, parts: list[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts])
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>\n{body}</html>\n'.encode(errors="replace")
