"""`rlhf export`: write a trained model for serving, and measure how far the result is from it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.config.export import ExportSettings
from pipeline.data.corpus import read_and_report
from pipeline.data.records import Record
from pipeline.models.loading import suppress_transformers_logging
from pipeline.serving import divergence, hub
from pipeline.serving.gguf import LlamaCpp, adapt_tokenizer_files, mark_user_tokens
from pipeline.serving.harness import TaskSuite
from pipeline.serving.llama_server import compare_served_model
from pipeline.serving.ollama import build_modelfile
from pipeline.serving.policy import TrainedPolicy
from pipeline.serving.result import ExportResult, format_measurements, log_result
from pipeline.serving.rounding import save_rounded_model
from pipeline.utils.atomic_io import write_atomically, write_text
from pipeline.utils.errors import UserError
from pipeline.utils.logging import logger
from pipeline.workflow.model_card import write_export_card

GGUF_FILE = "model.gguf"


@suppress_transformers_logging()
def export_model(settings: ExportSettings) -> ExportResult:
    """Every input is checked before any weights are read, and a failure at any point leaves no output."""
    if settings.format == "hub":
        hub.check_repository(settings.out, settings.public)
    out = settings.out if settings.format == "hub" else str(_resolve_output_path(settings.out))
    llama_cpp = LlamaCpp.find_installation(settings.llama_cpp) if settings.format in ("gguf", "ollama") else None
    policy = TrainedPolicy(settings.model, settings.base)
    modelfile = build_modelfile(policy, GGUF_FILE) if settings.format == "ollama" else None
    prompts = policy.encode_prompts(_load_prompts(settings))
    if settings.tasks and not policy.base:
        raise UserError(f"--tasks compares {policy.spec.path} with its base model. Name that with --base.")
    task_suite = TaskSuite(settings.tasks, settings.limit) if settings.tasks else None
    dtype = settings.dtype or policy.get_base_dtype()
    logger.info(f"Exporting {policy.spec.path} as {settings.format} in {dtype}.")

    samples = divergence.sample_references(policy.load_model(), policy.chat, prompts)
    base_kl = policy.measure_base_kl(samples)
    with _open_output(settings, out) as output, tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        directory, rounding, rounding_kl = save_rounded_model(policy, dtype, samples, base_kl, Path(scratch))
        result = ExportResult(
            model=policy.spec.path,
            base=policy.base,
            out=out,
            format=settings.format,
            dtype=dtype,
            rounding=rounding,
            rounding_kl=rounding_kl,
            kl=rounding_kl,
            base_kl=base_kl,
            token_count=sum(len(sample.completion_ids) for sample in samples),
            same_prompt_tokens=None,
            tasks=task_suite.compare_models(policy.base, str(directory)) if task_suite and policy.base else [],
        )
        if llama_cpp:
            file = Path(scratch, GGUF_FILE)
            adapt_tokenizer_files(directory, policy.chat, prompts[0])
            llama_cpp.convert_model(directory, file, dtype, Path(out).name.removesuffix(".gguf"))
            mark_user_tokens(file, policy.chat)
            measurements = compare_served_model(llama_cpp.server, file, policy.chat, samples)
            result["kl"], result["same_prompt_tokens"] = measurements
            os.renames(file, output if settings.is_single_file else output / GGUF_FILE)
            if modelfile:
                write_text(output / "Modelfile", modelfile)
        else:
            write_export_card(directory, policy.spec.path, policy.base, format_measurements(result))
            directory.rename(output)
    log_result(result, settings.public)
    return result


def _load_prompts(settings: ExportSettings) -> list[Record]:
    if settings.prompts is None:
        return [Record(prompt=prompt) for prompt in divergence.DEFAULT_PROMPTS]
    return list(read_and_report(settings.prompts, Record)[: divergence.MAX_PROMPTS])


def _resolve_output_path(out: str) -> Path:
    """Raise if `out` exists, unless it is an empty directory that a rename can replace, or if it cannot be created."""
    path = Path(out).expanduser().resolve()
    if path == Path.cwd() or os.path.ismount(path):
        raise UserError(f"{out} is the working directory or a mount point. Name a new directory inside it.")
    parent = next(filter(Path.exists, path.parents))
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write {path}: {parent} is not a writable directory.")
    if path.exists() and (path.suffix == ".gguf" or not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists, and an export replaces nothing. Choose another name, or delete it.")
    return path


@contextmanager
def _open_output(settings: ExportSettings, out: str) -> Iterator[Path]:
    """Yield an unused temporary path. If the block raises no exception, it is renamed or uploaded to `out`."""
    if settings.format == "hub":
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory, "model")
            hub.upload_directory(Path(directory, "model"), out, settings.public)
    else:
        with write_atomically(Path(out)) as path:
            yield path
            _resolve_output_path(out)  # Another process can have created it meanwhile.
