"""Tiny models, tokenizers and data, built here so that no test downloads anything."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SHAPES = ["gpt2", "neox", "llama"]
RARER_SHAPES = ["qwen3", "phi3", "mistral", "gemma2", "lfm2", "bloom"]
SHAPES_WITHOUT_CLASSIFIER = ["gemma4", "gemma3n", "lfm2", "granite", "falcon_h1"]

GOOD = ["good", "great", "lovely"]
BAD = ["bad", "dull", "awful"]
NOUNS = ["film", "book", "play", "song", "meal", "game", "show", "poem"]
WORDS = [*GOOD, *BAD, *NOUNS, "the", "was", "and", "how", "User", "Assistant", "user", "assistant", "system"]

# ChatML with a default system turn and a newline after each end of turn, as SmolLM2 ships.
CHATML = (
    "{% for m in messages %}"
    "{% if loop.first and m['role'] != 'system' %}{{ '<|im_start|>system\\nbe good<|im_end|>\\n' }}{% endif %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def build_byte_tokenizer(adds_bos=False, **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=specials,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*WORDS, " " + " ".join(WORDS)], trainer)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def build_sentencepiece_tokenizer():
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], initial_alphabet=[":", "\n"], show_progress=False)
    tokenizer.train_from_iterator([" ".join(WORDS)], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", unk_token="<unk>")


def build_word_tokenizer():
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *dict.fromkeys(word.lower() for word in WORDS)]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "[UNK]"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def save_language_model(shape, directory):
    """gpt2: no pad token or template. neox: adds a BOS, no template. llama: ChatML, pad = EOS, saved in bf16.

    All three have dropout in their configs. The other shapes cover architecture-specific behavior.
    """
    if shape == "llama":
        tokenizer = build_byte_tokenizer(eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=CHATML)
    elif shape == "neox":
        tokenizer = build_byte_tokenizer(adds_bos=True, bos_token="<s>", eos_token="<|endoftext|>")
    else:
        tokenizer = build_byte_tokenizer(bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    common = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.1,
        **{name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")},
    }
    modern = {**common, "intermediate_size": 64, "attention_dropout": 0.3}
    per_layer_inputs = {
        **modern,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size_per_layer_input": len(tokenizer),
        "hidden_size_per_layer_input": 8,
    }
    config = {
        "gpt2": lambda: transformers.GPT2Config(**common, resid_pdrop=0.3),
        "neox": lambda: transformers.GPTNeoXConfig(**modern, hidden_dropout=0.3),
        "llama": lambda: transformers.LlamaConfig(**modern, num_key_value_heads=1, tie_word_embeddings=True),
        "qwen3": lambda: transformers.Qwen3Config(**modern, num_key_value_heads=1, head_dim=16),
        "phi3": lambda: transformers.Phi3Config(**modern, original_max_position_embeddings=128),
        "mistral": lambda: transformers.MistralConfig(**modern, num_key_value_heads=1, sliding_window=6),
        "lfm2": lambda: transformers.Lfm2Config(
            **modern, num_key_value_heads=1, layer_types=["conv", "full_attention"]
        ),
        "bloom": lambda: transformers.BloomConfig(**common),
        "gemma2": lambda: transformers.Gemma2Config(
            **modern, num_key_value_heads=1, head_dim=16, sliding_window=4, final_logit_softcapping=1.0
        ),
        "gemma3n": lambda: transformers.Gemma3nTextConfig(**per_layer_inputs, laurel_rank=4, altup_num_inputs=2),
        "gemma4": lambda: transformers.Gemma4Config(
            text_config={**per_layer_inputs, "global_head_dim": 32, "use_double_wide_mlp": True, "pad_token_id": 3}
        ),
        "granite": lambda: transformers.GraniteConfig(**modern, embedding_multiplier=3.0, logits_scaling=2.0),
        "falcon_h1": lambda: transformers.FalconH1Config(
            **modern, num_key_value_heads=1, mamba_d_ssm=32, mamba_n_heads=2, mamba_d_state=4, mamba_chunk_size=16
        ),
    }[shape]()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16 if shape == "llama" else torch.float32).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def save_encoder(directory, labels=None):
    """A BERT with its own tokenizer: a classifier if it has `labels`, otherwise a masked language model."""
    tokenizer = build_word_tokenizer()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=48,
        initializer_range=0.2,
        id2label=dict(enumerate(labels or ["a", "b"])),
    )
    torch.manual_seed(0)
    model_class = transformers.BertForSequenceClassification if labels else transformers.BertForMaskedLM
    model_class(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def save_data(directory):
    """Reviews in which the good words are preferred."""
    generator = random.Random(0)
    prompts = [f"how was the {a} and the {b}" for a in NOUNS for b in NOUNS] + [f"how was the {a}" for a in NOUNS]
    generator.shuffle(prompts)
    test_prompts = prompts[:8]
    prompts = prompts[8:]

    def sample_completion(words):
        return " and ".join(generator.choices(words, k=generator.randint(1, 3)))

    files = {
        "demonstrations": [{"prompt": prompt, "completion": sample_completion(GOOD + BAD)} for prompt in prompts],
        "preferences": [
            {"prompt": prompt, "chosen": sample_completion(GOOD), "rejected": sample_completion(BAD)}
            for prompt in prompts
        ],
        "prompts": [{"prompt": prompt} for prompt in prompts],
        "test_prompts": [{"prompt": prompt} for prompt in test_prompts],
    }
    return {name: write_rows(directory / f"{name}.jsonl", rows) for name, rows in files.items()}


def count_good(completions, **_):
    return [sum(word in GOOD for word in completion.split()) for completion in completions]


def build_recipe(model, data, output_dir):
    stage = {"max_steps": 3, "batch_size": 8, "learning_rate": 3e-3}
    return {
        "model": model,
        "output_dir": str(output_dir),
        "precision": "fp32",
        "data": dict(data),
        "sft": dict(stage),
        "reward": {**stage, "min_accuracy": 0},
        "ppo": {**stage, "max_steps": 2, "learning_rate": 1e-3, "max_new_tokens": 8, "guard": {"replies": 16}},
    }
