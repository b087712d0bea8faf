# distilgpt2 learns to write positive one-line reviews. data/README.md says how the data was made.
model: distilbert/distilgpt2
format: text  # the completion continues the prompt

data:
  demonstrations: ../data/quickstart/demonstrations.jsonl
  preferences: ../data/quickstart/preferences.jsonl
  prompts: ../data/quickstart/prompts.jsonl
  test_prompts: ../data/quickstart/test_prompts.jsonl

sft:
  batch_size: 16
  lora: true
  learning_rate: 1.0e-3

reward:
  batch_size: 8
  lora: true
  learning_rate: 1.0e-3

ppo:
  kl_target: 4  # nats per completion; higher gives more reward, and text less like the SFT model's
  max_steps: 40
  batch_size: 32
  lora: {last_layers: 3}
  learning_rate: 1.0e-3
  gae_lambda: 0.5  # the value model starts from the reward model, so its early estimates are usable
  max_new_tokens: 32
  temperature: 0.8

evaluate:
  # An independent judge: it is not used in training, and labeled none of the data.
  judge:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
