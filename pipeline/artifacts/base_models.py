"""Find the model that an adapter or a checkpoint was trained on, after its run was moved or retrained."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.artifacts.run_directory import RunDirectory, find_stage_directory, get_run_directory, read_stage_record
from pipeline.config.relocation import relocate_path
from pipeline.utils.errors import UserError
from pipeline.utils.hashing import hash_value
from pipeline.utils.model_identity import identify_model, is_local


def find_base_model(artifact: str, saved_base: str, fingerprint: str | None) -> str:
    """Return the model whose identity hashes to `fingerprint`. It was at `saved_base` when `artifact` was written.

    A Hub name carries its own revision. An adapter that was not trained here has no `fingerprint`.
    """
    if fingerprint is None or not is_local(saved_base):
        return saved_base
    for candidate in dict.fromkeys(_list_candidates(Path(artifact).absolute(), saved_base)):
        if hash_value(identify_model(candidate)) == fingerprint:
            return candidate
    raise UserError(f"{artifact} was trained on {saved_base}, which has since changed or been deleted.")


def _list_candidates(artifact: Path, saved_base: str) -> Iterator[str]:
    yield saved_base
    for path in (artifact, Path(saved_base)):
        stage_directory = find_stage_directory(path)
        if stage_directory is None:
            continue
        run = RunDirectory(get_run_directory(stage_directory))
        if saved_recipe := read_stage_record(stage_directory).get("recipe"):
            yield relocate_path(saved_base, Path(saved_recipe["output_dir"]), run.path)
        yield from (
            source.get_model_path(Path(saved_base).parent.name) for source in (run, *reversed(run.list_archives()))
        )
