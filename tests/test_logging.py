"""Progress output is shown by default, and a caller can silence or capture it through `logging`."""

import io
import logging
import sys

import pytest
from rich.console import Console

import pipeline
from pipeline.utils import logging as pipeline_logging
from pipeline.utils import progress

SECRET = "hf_0123456789abcdef"
BAR = "━"


@pytest.fixture
def logger(monkeypatch):
    """The `pipeline` logger. Changes to its level and handlers are undone after the test."""
    logger = logging.getLogger("pipeline")
    level = logger.level
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    yield logger
    logger.setLevel(level)


@pytest.fixture
def terminal(monkeypatch):
    """Make the console treat standard output as a terminal, so that it draws progress bars."""
    monkeypatch.setenv("TERM", "xterm")
    console = Console(force_terminal=True, color_system=None, width=100)
    monkeypatch.setattr(pipeline_logging, "console", console)
    monkeypatch.setattr(progress, "console", console)


def run_task(logger):
    with progress.track_progress("task", total=2) as advance:
        advance("loss 2")
        logger.info("info record")
        logger.warning("warning record")
        advance("loss 1")


def test_python_api_shows_progress_unless_the_level_is_warning(one_recipe, logger, capfd):
    pipeline.sft(one_recipe, {"sft.max_steps": 2})
    assert "sft 2/2" in capfd.readouterr().out
    logger.setLevel(logging.WARNING)
    pipeline.sft(one_recipe, {"sft.max_steps": 2}, restart=True)
    output = capfd.readouterr()
    assert [line for line in (output.out + output.err).splitlines() if not line.startswith("Warning:")] == []


def test_warning_level_hides_the_progress_bar(logger, terminal, capsys):
    run_task(logger)
    output = capsys.readouterr().out
    assert BAR in output and "info record" in output and "left)" not in output
    logger.setLevel(logging.WARNING)
    run_task(logger)
    assert capsys.readouterr() == ("Warning: warning record\n", "")


@pytest.mark.parametrize("handler_logger_name", ["pipeline", "root"])
def test_handler_captures_progress_with_secrets_masked(handler_logger_name, logger, terminal, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    stream = io.StringIO()
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger(handler_logger_name).addHandler(logging.StreamHandler(stream))
    run_task(logger)
    logger.info("100%% of %s", SECRET)
    assert "task 2/2  loss 1" in stream.getvalue()
    for output in (stream.getvalue(), capsys.readouterr().out):
        assert "100% of <HF_TOKEN>" in output and SECRET not in output


@pytest.mark.parametrize("handler_level", [logging.NOTSET, logging.WARNING])
def test_basic_config_does_not_duplicate_records(handler_level, logger, terminal, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])  # `basicConfig` does nothing while pytest's handlers are there.
    logging.basicConfig()
    logging.root.handlers[0].setLevel(handler_level)
    run_task(logger)
    output = "".join(capsys.readouterr())
    assert (output.count("info record"), output.count("warning record")) == (1, 1)
    assert (BAR in output) == (handler_level == logging.WARNING)


def test_stream_handler_on_the_package_logger_does_not_duplicate_records(logger, capsys):
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.info("info record")
    assert capsys.readouterr().out == "info record\n"
