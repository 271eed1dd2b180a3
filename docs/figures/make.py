"""Remakes the docs' measured tables and their pictures, from the JSON files in this folder."""

from plots import draw_all
from tables import PAGES, updated

if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
    draw_all()
