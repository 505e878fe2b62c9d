"""Writes a `Page`: one self-contained HTML file, the verdict as Markdown, and the exports."""

from collections.abc import Mapping
from importlib.resources import files

import jinja2
from markupsafe import Markup

from studies.engine.report.content import Page
from studies.engine.report.figures import draw
from studies.engine.report.tables import as_csv, as_latex, cell_text, markdown_text, text_columns
from studies.engine.storage.folder import Folder

SYNTHETIC = "SYNTHETIC data"


def write_page(
    page: Page, folder: Folder, *, exports: bool = True, pdf: bool = True, further: Mapping[str, bytes] = {}
) -> None:
    """With `exports`, this page's tables and figures and the `further` files replace the study's older exports."""
    html, exported = render(page, exports=exports, pdf=pdf)
    exported |= further
    inventory = folder.inventory
    inventory.write(folder.report, html.encode())
    inventory.write(folder.verdict, verdict_markdown(page).encode())
    for name, content in exported.items():
        inventory.write(folder.exports / name, content)
    if exports:
        inventory.remove(*(old for old in inventory.files(folder.exports) if old.name not in exported))


def render(page: Page, *, exports: bool = False, pdf: bool = False) -> tuple[str, dict[str, bytes]]:
    """The HTML, and the exports by name."""
    svgs, exported = {}, dict[str, bytes]()
    for section in page.sections:
        for figure in section.figures:
            drawn = draw(figure, ("svg", "pdf") if exports and pdf else ("svg",), SYNTHETIC * page.synthetic)
            svg = drawn.pop("svg").decode()
            svgs[figure.name] = Markup(svg[svg.index("<svg") :])  # matplotlib has escaped its text
            exported |= {f"{figure.name}.{form}": content for form, content in drawn.items()}
        for table in section.tables if exports else ():
            latex = f"% {SYNTHETIC}\n" * page.synthetic + as_latex(table)
            exported |= {f"{table.name}.csv": as_csv(table).encode(), f"{table.name}.tex": latex.encode()}
        exported |= {name: text.encode() for name, text in section.files.items() if exports}
    template = jinja2.Template(
        files(__package__).joinpath("page.html").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(page=page, svgs=svgs, cell_text=cell_text, text_columns=text_columns), exported


def verdict_markdown(page: Page) -> str:
    headline, *rest = page.verdict
    parts = [f"**{markdown_text(f'{SYNTHETIC}. ' * page.synthetic + headline)}**"]
    for title, sentences in (("", rest), ("What to do next:\n\n", page.advice), ("Bear in mind:\n\n", page.notes)):
        if sentences:
            parts.append(title + "\n".join(f"- {markdown_text(sentence)}" for sentence in sentences))
    return "\n\n".join([*parts, "The evidence is in `report.html`, under Artifacts.\n"])
