# A pre-training mix. From step 90,000 to 100,000 the web fades, and curated text, which is not read before, comes in.
base_config: base.yml

dataset_type: grain
data_root: gs://my-bucket/data
tokenizer_path: gs://my-bucket/tokenizer.model
global_batch_size: 1024
expansion_factor_real_data: 4
steps: 100000

stop_criterion: cycle_forever
mixture_interpolation: linear
mixture:
  web:
    path: ${data_root}/web/*.array_record*
    weight: {0: 0.8, 90000: 0.8, 100000: 0.3}
  code:
    path: ${data_root}/code/*.parquet
    columns: content
    weight: 0.2
  curated:
    weight: {0: 0, 90000: 0, 100000: 0.5}
    mixture:
      books: {path: "${data_root}/books/*.jsonl.gz", weight: 3}
      papers: {path: "${data_root}/papers/*.jsonl", weight: 1}

eval_interval: 1000
eval_sets:
  web: ${data_root}/held_out/web.jsonl
  books: ${data_root}/held_out/books.jsonl
