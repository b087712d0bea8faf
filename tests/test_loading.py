"""Planning checks: the errors of a full load, from configs and weight file headers alone."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline import UserError
from pipeline.models import loading
from pipeline.models.classifier import check_scalar_head, load_with_scalar_head

CORRUPTIONS = {
    "no weights file": lambda file: file.unlink(),
    "truncated data": lambda file: file.write_bytes(file.read_bytes()[:-8]),
    "truncated header": lambda file: file.write_bytes(file.read_bytes()[:100]),
    "invalid header": lambda file: file.write_bytes(file.read_bytes().replace(b'"dtype"', b"garbage")),
}


def get_error(function, *arguments):
    with pytest.raises(UserError) as raised:
        function(*arguments)
    return str(raised.value)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_checks_raise_the_error_of_a_full_load(models, tmp_path, corruption):
    name = str(shutil.copytree(models["gpt2"], tmp_path / "model"))
    CORRUPTIONS[corruption](tmp_path / "model" / "model.safetensors")
    assert get_error(loading.check_causal_lm, name) == get_error(loading.load_causal_lm, name)
    assert get_error(check_scalar_head, name) == get_error(load_with_scalar_head, name, None)


def test_check_causal_lm_names_a_missing_weight(models, tmp_path):
    file = shutil.copytree(models["gpt2"], tmp_path / "model") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if name != "transformer.ln_f.bias"}, file)
    assert "no weights for transformer.ln_f.bias" in get_error(loading.check_causal_lm, str(file.parent))


def test_checks_build_the_model_on_the_meta_device(any_model, monkeypatch):
    devices = set()
    load_weights = loading.load_weights

    def record_devices(*arguments, **options):
        model, missing = load_weights(*arguments, **options)
        devices.update(parameter.device.type for parameter in model.parameters())
        return model, missing

    monkeypatch.setattr(loading, "load_weights", record_devices)
    assert loading.check_causal_lm(any_model).vocab_size == len(AutoTokenizer.from_pretrained(any_model))
    check_scalar_head(any_model, 1)
    assert devices == {"meta"}


def test_progress_bars_are_hidden_only_inside_suppress_transformers_logging(models, capsys):
    with loading.suppress_transformers_logging():
        AutoModelForCausalLM.from_pretrained(models["gpt2"])
    assert not capsys.readouterr().err
    AutoModelForCausalLM.from_pretrained(models["gpt2"])
    assert "Loading weights" in capsys.readouterr().err
