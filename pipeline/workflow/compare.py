"""`rlhf compare`, and the steps of a comparison that it shares with `rlhf run`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from pipeline.artifacts.output_directory import check_comparison_directory, lock_directory
from pipeline.artifacts.run_directory import REPORT_FILE
from pipeline.artifacts.run_writer import RunWriter
from pipeline.config.commands import CompareSettings
from pipeline.data.corpus import read_and_report
from pipeline.data.records import Demonstration, Record
from pipeline.data.splits import count_prompts, hash_prompt
from pipeline.distributed.context import DistributedContext
from pipeline.evaluation.comparison import ComparisonResult, JudgeSpec, judge_outputs
from pipeline.evaluation.evaluator import GenerationEvaluator
from pipeline.evaluation.model_spec import resolve_models
from pipeline.evaluation.report.page import render_report
from pipeline.evaluation.sampling import build_selector, resolve_sampling
from pipeline.evaluation.summary import Summary
from pipeline.evaluation.training_overlap import measure_training_overlap
from pipeline.evaluation.verdict import VerdictContext, add_verdict, log_comparison
from pipeline.generation.completions import build_probe_completion
from pipeline.models.loading import suppress_transformers_logging
from pipeline.models.provenance import Role, collect_scorer_provenance, find_judge_role, read_provenance
from pipeline.rewards.judges import format_judge_name
from pipeline.rewards.prompt_groups import group_by_prompt, select_demonstrations, select_prompt_rows
from pipeline.utils.logging import logger
from pipeline.workflow.judges import open_comparison_judge


def run_comparison(
    evaluator: GenerationEvaluator,
    judge: JudgeSpec,
    context: VerdictContext,
    writer: RunWriter,
    distributed: DistributedContext,
    display_names: Mapping[str, str],
    extend_summary: Callable[[Summary], None] = lambda summary: None,
) -> ComparisonResult:
    """Sample, judge, and write the results. `extend_summary` adds fields before they are written."""
    outputs = evaluator.evaluate_models(distributed)
    summary, rows = judge_outputs(outputs, evaluator.reference.name, evaluator.sampling, judge)
    result = ComparisonResult(summary, rows, judge, display_names)
    add_verdict(result, context)
    extend_summary(summary)
    all_rows = [row for model_rows in rows.values() for row in model_rows]
    distributed.run_on_main(lambda: writer.write_comparison(summary, all_rows, render_report(result, writer.run)))
    log_comparison(result)
    return result


@suppress_transformers_logging()
def compare_models(settings: CompareSettings) -> Summary:
    """The first of `settings.models` is the baseline."""
    distributed = DistributedContext(settings)
    check_comparison_directory(settings.out)
    records = read_and_report(settings.prompts, Record)
    rows = select_prompt_rows(records, settings.max_prompts)
    all_demonstrations = read_and_report(settings.demonstrations, Demonstration)
    demonstrations = select_demonstrations(all_demonstrations, settings.max_prompts)
    specs = resolve_models(settings.models)
    sampling = resolve_sampling(settings, specs)
    prompts = group_by_prompt(list(rows), sampling.temperature)
    if len(rows) < len(records) or len(prompts) < len(rows):
        logger.info(
            f"Using {count_prompts(rows)} of the {count_prompts(records)} distinct prompts in {len(records)} rows. "
            "--max-prompts sets the limit."
        )
    baseline = specs[0].name
    selector = build_selector(settings, prompts, sampling.format, distributed)
    evaluator = GenerationEvaluator(specs, prompts, demonstrations, sampling, selector)
    encoded_prompts = evaluator.prompts[baseline]

    open_judge = partial(open_comparison_judge, settings.judge, prompts, sampling.format, distributed)
    open_judge(None).check_completion(build_probe_completion(encoded_prompts[0], evaluator.encoder.chats[baseline]))
    provenance = read_provenance(*(spec.config for spec in specs))
    provenance |= collect_scorer_provenance(Role.BEST_OF_N_SELECTOR, settings.reward or [])
    judge = JudgeSpec(settings.judge, find_judge_role(settings.judge, provenance), partial(open_judge, settings.out))

    encoded_hashes = {hash_prompt(prompt.record) for prompt in encoded_prompts}
    rows = rows[np.array([hash_prompt(row) in encoded_hashes for row in rows])]
    overlaps = {spec.name: measure_training_overlap(spec.path, rows) for spec in specs}
    context = VerdictContext([(spec.name, baseline) for spec in specs], overlaps=overlaps)

    logger.info(
        f"{len(encoded_prompts)} prompts in the {sampling.format} format, up to {sampling.max_new_tokens} new "
        f"tokens at temperature {sampling.temperature:g}, judged by {format_judge_name(settings.judge)}"
    )
    with distributed.handle_failures(), ExitStack() as stack:
        distributed.run_on_main(lambda: stack.enter_context(lock_directory(settings.out, "run")))
        display_names = {spec.name: spec.name for spec in specs}
        result = run_comparison(evaluator, judge, context, RunWriter(settings.out), distributed, display_names)
    logger.info(f"Report: {settings.out / REPORT_FILE}")
    return result.summary
