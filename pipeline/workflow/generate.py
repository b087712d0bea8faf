"""`rlhf generate`: one model's completions for a file of prompts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.config.commands import GenerateSettings
from pipeline.data.corpus import read_and_report
from pipeline.data.records import Record
from pipeline.data.sources import is_saved_dataset
from pipeline.data.table import Table
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.model_spec import resolve_models
from pipeline.evaluation.sampling import ModelSampler, MultiModelEncoder, build_selector, resolve_sampling
from pipeline.models.loading import suppress_transformers_logging
from pipeline.utils.atomic_io import check_output_is_not_input, write_jsonl
from pipeline.utils.errors import UserError
from pipeline.utils.progress import track_progress
from pipeline.utils.seeds import SeedStream

Row = dict[str, object]

_COMPLETIONS_PER_BATCH = 256
_OUTPUT_FIELDS = ("completion", "finished")


@suppress_transformers_logging()
def generate_completions_file(settings: GenerateSettings, output_path: Path | None, force: bool) -> list[Row]:
    if output_path and (output_path.is_dir() or (output_path.exists() and not force)):
        raise UserError(f"{output_path} already exists. Choose another file, or pass --force to replace a file.")
    distributed = DistributedContext(settings)
    if distributed.process_count > 1:
        raise UserError("`generate` runs in one process. Start it without a launcher.")
    prompts = read_and_report(settings.prompts, Record)
    if output_path:
        check_output_is_not_input(output_path, _iter_input_paths(settings, prompts))
    with distributed.handle_failures():
        rows = _generate_rows(settings, list(prompts), distributed)
    if output_path:
        write_jsonl(output_path, rows)
    return rows


def _iter_input_paths(settings: GenerateSettings, prompts: Table[Record]) -> Iterator[str | Path]:
    """Yield the prompt files, and the files of the saved datasets, the model and the rewards."""
    yield from (report.origin for report in prompts.reports)
    names = [model.model for model in settings.models]
    names += [scorer.model or scorer.name.rpartition(":")[0] for scorer in settings.reward or ()]
    names += [source.name for source in settings.prompts if is_saved_dataset(Path(source.name))]
    for path in (Path(name).expanduser() for name in names):
        yield path
        # No loader reads JSON Lines from these directories, so such a file is an earlier output.
        yield from (file for file in path.rglob("*") if file.suffix != ".jsonl")


def _choose_column_names(records: list[Record], fields: Sequence[str]) -> dict[str, str]:
    """Map each of the output `fields` to an unused name for an input column, such as `input_completion`."""
    column_names = {name for record in records for name in record.columns}
    new_names = {}
    for field in fields:
        new_names[field] = f"input_{field}"
        while new_names[field] in column_names:
            new_names[field] = f"input_{new_names[field]}"
    return new_names


def _generate_rows(settings: GenerateSettings, records: list[Record], distributed: DistributedContext) -> list[Row]:
    (spec,) = resolve_models(settings.models)
    sampling = resolve_sampling(settings, [spec])
    selector = build_selector(settings, records, sampling.format, distributed)
    encoder = MultiModelEncoder([spec], sampling)
    prompts = encoder.encode_prompts(records)[spec.name]
    sampler = ModelSampler(spec, encoder, distributed)
    new_names = _choose_column_names(records, _OUTPUT_FIELDS + (("reasoning",) if sampling.thinking else ()))
    batch_size = max(1, _COMPLETIONS_PER_BATCH // spec.best_of)
    offsets = range(0, len(prompts), batch_size)
    rows = []
    with track_progress("sampling", len(offsets)) as advance_progress:
        for offset in offsets:
            stream = (SeedStream.COMPARISON, 0, offset)
            for output in sampler.sample_completions(prompts[offset : offset + batch_size], stream, selector):
                record = output.prompt.record
                columns = {new_names.get(name, name): value for name, value in record.columns.items()}
                rows.append(
                    {**columns, "prompt": record.prompt, **output.get_text_fields(), "finished": output.finished}
                )
            advance_progress(f"{len(rows)} completions")
    return rows
