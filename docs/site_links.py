"""A MkDocs hook that puts the files that pages link to outside docs/, such as examples, into the site under source/.

So a page links to them by their real paths, which work on a code host too.
"""

import functools
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[)#])")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml", ".txt": "text"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def add(path: Path) -> str:
        """Gives the place of a file in the site, and puts it there if it is from outside."""
        if path.is_relative_to(DOCS):
            return path.relative_to(DOCS).as_posix()
        name, is_shown = path.relative_to(ROOT).as_posix(), path.is_dir() or path.suffix in LANGUAGES
        uri = f"source/{name}{'.md' * is_shown}"
        if files.get_file_from_path(uri) is None:
            content = _as_page(path, name) if is_shown else path.read_bytes()
            files.append(file := File.generated(config, uri, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
            if path.is_dir() or path.suffix == ".md":
                relink(file, path if path.is_dir() else path.parent)
        return uri

    def new_link(page: File, folder: Path, link: re.Match[str]) -> str:
        target = (folder / link[0]).resolve()
        if not target.exists():  # MkDocs reports it.
            return link[0]
        return posixpath.relpath(add(target), posixpath.dirname(page.src_uri) or ".")

    def relink(page: File, folder: Path) -> None:
        page.content_string = LINK.sub(functools.partial(new_link, page, folder), page.content_string)

    for page in files.documentation_pages():
        relink(page, (DOCS / page.src_uri).parent)
    return files


def _as_page(path: Path, name: str) -> str:
    if path.is_dir():
        shown = sorted(each.name for each in path.iterdir() if each.suffix in LANGUAGES)
        return f"# {name}\n\n" + "".join(f"- [{each}]({each})\n" for each in shown)
    return f"# {name}\n\n````{LANGUAGES[path.suffix]}\n{path.read_text()}````\n"
