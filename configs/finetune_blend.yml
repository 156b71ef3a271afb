# A fine-tuning blend. Each source is seen a set number of times, and all end together.
base_config: base.yml

dataset_type: grain
data_root: gs://my-bucket/data
tokenizer_type: huggingface
tokenizer_path: gs://my-bucket/chat_tokenizer
use_sft: true
sft_train_on_completion_only: true
train_data_columns: [messages]
global_batch_size: 64
max_target_length: 4096
long_records: whole_turns  # A chat that is longer than a row ends after the last reply that fits.

mixture:
  chat:
    path: ${data_root}/chat/*.parquet
    repetitions: 0.5
  math:
    path: ${data_root}/math.jsonl
    columns: [question, answer]
    repetitions: 3
