"""Upload an exported directory to a new or empty Hub repository."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from pipeline.utils.errors import UserError, get_first_line
from pipeline.utils.logging import sanitize_text

# The files that can contain text from the user's recipe, such as the system prompt.
_RECIPE_TEXT_FILES = ("README.md", "config.json", "chat_template.jinja")


@contextmanager
def _report_hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, httpx2.HTTPError) as error:
        cause = getattr(error, "server_message", None) or get_first_line(error)
        raise UserError(f"Cannot upload to {repository}: {cause.rstrip('.')}.") from error


def check_repository(repository: str, public: bool) -> str | None:
    """Raise unless `repository` is absent, or empty with the requested visibility. Return its head commit, if any."""
    if repository.count("/") != 1:
        raise UserError(f"With --format hub, OUT is a repository name in the form owner/name, not {repository}.")
    if get_token() is None:
        raise UserError("Uploading needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    with _report_hub_errors(repository):
        try:
            info = HfApi().model_info(repository)
        except RepositoryNotFoundError:
            return None
    if not info.private and not public:
        raise UserError(f"{repository} exists and is public. Choose a new name, or pass --public to publish the model.")
    if any(file.rfilename != ".gitattributes" for file in info.siblings or ()):
        raise UserError(f"{repository} already has files, which an export never replaces. Choose a new name.")
    if info.private and public:
        raise UserError(f"{repository} exists and is private. Choose a new name, or omit --public.")
    return info.sha


def upload_directory(directory: Path, repository: str, public: bool) -> None:
    """Upload every file in one commit."""
    for file in filter(Path.is_file, map(directory.joinpath, _RECIPE_TEXT_FILES)):
        if any(sanitize_text(word) != word for word in file.read_text(encoding="utf-8").split() if word.isprintable()):
            raise UserError(f"{file.name} contains a credential from the environment, so nothing was uploaded.")
    files = filter(Path.is_file, sorted(directory.rglob("*")))
    operations = [CommitOperationAdd(file.relative_to(directory).as_posix(), file) for file in files]
    with _report_hub_errors(repository):
        HfApi().create_repo(repository, private=not public, exist_ok=True)
        head_commit = check_repository(repository, public)  # It can have been created since the first check.
        HfApi().create_commit(repository, operations, commit_message="Add the model", parent_commit=head_commit)
