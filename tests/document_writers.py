"""A text as Python's libraries save it in each format."""

import html
import io
import zipfile
from email.message import EmailMessage

import docx
import openpyxl
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Paragraph, SimpleDocTemplate


def saved(save):
    stream = io.BytesIO()
    save(stream)
    return stream.getvalue()


def as_docx(text):
    document = docx.Document()
    for paragraph in text.split("\n\n"):
        document.add_paragraph(paragraph)
    return saved(document.save)


def as_pdf(text, **style):
    """With a running title and page numbers."""

    def margins(canvas, document):
        canvas.drawString(72, 800, "Term paper")
        canvas.drawString(290, 40, str(document.page))

    style = ParagraphStyle(
        "body", **{"fontName": "Times-Roman", "fontSize": 12, "leading": 24, "spaceAfter": 12} | style
    )
    paragraphs = [Paragraph(_markup(paragraph), style) for paragraph in text.split("\n\n")]
    return saved(lambda stream: SimpleDocTemplate(stream).build(paragraphs, onFirstPage=margins, onLaterPages=margins))


def as_xlsx(**sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return saved(workbook.save)


def as_html(text):
    paragraphs = "\n".join(f"<p>{_markup(paragraph)}</p>" for paragraph in text.split("\n\n"))
    return f'<!DOCTYPE html><meta charset="utf-8"><title>Term paper</title>\n{paragraphs}'.encode()


def as_mail(text, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "ann@example.org", "Term paper"
    message.set_content(text, **options)
    return message


def as_odt(body):
    namespaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "text"))
    content = f"<office:body><office:text>{body}</office:text></office:body>"
    return as_zip({"content.xml": f"<office:document-content {namespaces}>{content}</office:document-content>"})


def as_zip(parts):
    def save(stream):
        with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as package:
            for name, content in parts.items():
                package.writestr(name, content)

    return saved(save)


def _markup(paragraph):
    return html.escape(paragraph).replace("\n", "<br/>")
