# Every key of input_pipeline, with its default. Start a config of your own with `base_config: base.yml`.
# Keys marked (new) are not MaxText's. docs/configuration.md says how a config is resolved.

# ---- Data (docs/formats.md) ----
dataset_type: synthetic  # synthetic, grain (files), tfds, hf, olmo_grain or c4_mlperf. Unset, the keys that name data decide.
grain_train_files: ""  # a file, folder or pattern, on disk or at a URL; or "a*,0.3;b*,0.7"; or a grain.MapDataset
grain_eval_files: ""  # the same, for evaluation
grain_file_type: arrayrecord  # or tfrecord, parquet, arrow, jsonl, csv, tsv, text, tar, mmap, mmap_npy, npy; else the names decide
train_data_columns: [text]  # the columns to read: one for pre-training, more for SFT and DPO
eval_data_columns: [text]  # the same, for evaluation. Unset, it follows train_data_columns.
tokenize_train_data: true  # false: the column holds ids, which get no BOS or EOS
tokenize_eval_data: true  # the same, for evaluation. Unset, it follows tokenize_train_data.
train_transforms: []  # (new) Grain Map, RandomMap and Filter transforms or their dotted names, run before tokenizing
eval_transforms: []  # (new) the same, for evaluation
train_filters: []  # (new) [[column, operator, value], ...], all of which must hold; or several such lists, of which one must
eval_filters: []  # (new) the same, for evaluation
train_exclude: null  # (new) {column: id, values: FILE}: these documents become padding, and all others keep their step
holdout: 0.0  # (new) the share of each source that is kept from training, and evaluated unless other data is named
new_files: error  # (new) or ignore, next_epoch: what a resume does about files that have appeared since
max_bad_records: 0  # (new) how many unreadable records may be skipped
data_stall_timeout_s: 600  # (new) how long a reader may keep a step waiting before every host raises an error
data_worker_processes: auto  # (new) on each reader; auto starts them where they help, and 0 is threads alone
data_memory_budget_mb: null  # (new) for a reader's rows and buffers; null: 1,000, plus 32 for each worker process
data_scratch_dir: ""  # (new) where a reader unpacks a source of few large sequential files. Empty: the temporary folder.
data_exchange: auto  # (new) how rows reach their devices: auto, staged or all_reduce. It never changes a batch.
vocab_size: 32000  # bounds the ids of synthetic data. If you set it, a larger id in real data is an error.

# dataset_type=tfds
dataset_path: ""  # the folder that holds prepared data sets
dataset_name: c4/en:3.1.0  # name/config:version
eval_dataset_name: c4/en:3.1.0  # the same, for evaluation
train_split: train  # may be a slice, such as train[:10%], which files and dataset_type=hf take too
eval_split: validation  # the same, for evaluation

# dataset_type=hf
hf_path: ""  # a name on the Hub, with @revision or not; a folder; or parquet, json, csv, text or arrow, with files below
hf_name: ""  # the data set's config
hf_data_dir: ""  # a folder within the data set
hf_train_files: ""  # patterns that choose its files, in the place of train_split
hf_eval_files: ""  # the same, for evaluation
hf_eval_split: ""  # empty: eval_split
hf_access_token: ""  # empty: the variable HF_TOKEN. It never reaches a log or a checkpoint.

# grain_file_type=mmap and npy
mmap_eod_id: 0  # the id that ends a document. Unset, npy files take the EOS of tokenizer_path, if there is one.
reset_attention_mask: true  # a new segment after each document
eod_mask_loss: false  # no loss where the input is that id
mmap_split_sentences: false  # the index lists sentences, which are joined into documents
packing_max_segments_per_sample: 25  # a segment shorter than the row over this joins the next; 0: none does
token_dtype: ""  # (new) the type of the ids in files with no header, such as uint16

# grain_file_type=mmap_npy, dataset_type=olmo_grain and c4_mlperf (docs/maxtext-data.md)
mmap_npy_split: ""  # shares of the documents, such as 99,1: the first is for training, and the second for evaluation
blend_index_dir: ""  # a folder with Megatron's dataset_index.npy and dataset_sample_index.npy
olmo_index_path: ""  # the JSON index of the token files
olmo_path_remap_from: ""  # a prefix of the paths in it
olmo_path_remap_to: ""  # and what takes its place
olmo_apply_ngram_filter: true  # rows with long repeats carry no loss
use_stream_chunking: null  # c4_mlperf cuts one stream into rows. null: if the data holds ids.

# ---- Tokenizer ----
tokenizer_path: ""  # a file, folder, URL or Hub name[@revision]. Empty: an installed MaxText's Llama 2 file.
tokenizer_type: sentencepiece  # or tiktoken (Llama 3), huggingface. Unset, the path decides.
tokenizer_backend: auto  # (new) auto: a faster library where it is installed and gives the same ids; or reference
add_bos: true  # put the tokenizer's BOS before each text
add_eos: true  # and its EOS after it

# ---- Rows ----
max_target_length: 2048  # tokens in a row
# For a record that is longer than a row (docs/long-records.md). auto splits text and ids, and refuses chats and pairs.
long_records: auto  # (new) or split, truncate, whole_turns, drop, error
use_truncation: null  # MaxText's key: true is long_records=truncate, and false is auto
packing: true  # false: one document a row. Unset, it is false for DPO, images and block diffusion.
grain_packing_type: first_fit  # first_fit and best_fit keep documents whole; concat_then_split fills every row
max_segments_per_seq: -1  # 0 or less: no limit
mask_document_boundaries: true  # (new) false: a document's last token learns the next one's first, as in MaxText
add_source_column: false  # (new) adds `source` to the batch: each row's index in the iterator's source_names
extra_columns: []  # (new) columns of numbers that follow their tokens into the batch; or {name: int32, float32 or any}

# ---- Fine-tuning (docs/fine-tuning.md) ----
use_sft: false  # records are conversations
sft_train_on_completion_only: false  # true: only the assistant's replies carry loss
chat_template: ""  # Jinja text in the place of the tokenizer's own
chat_template_path: ""  # or a file with it
chat_template_kwargs: {}  # (new) variables for the template; a data column of this name overrides them for a record
chat_ignore: []  # (new) parts of a chat that the template may leave out, such as reasoning, tools or system
formatting_func_path: ""  # the dotted name of a function from a record to messages
formatting_func_kwargs: {}  # more arguments for that function
use_dpo: false  # records are pairs of a chosen and a rejected reply
dpo:
  max_prompt_length: null  # null: half of max_target_length

# ---- Images, distillation and diffusion (docs/maxtext.md) ----
use_multimodal: false  # records are a prompt, a response and images, for the installed MaxText's model_name
train_image_column: [image]  # one column or several
eval_image_column: [image]  # the same, for evaluation. Unset, it follows train_image_column.
is_offline_distillation: false  # records are rows with a teacher's top_k_logits and top_k_indices
training_objective: causal_lm  # or block_diffusion
causal_block_size: 32  # tokens in a block, which share a rate of noise
block_diffusion_mask_id: -1  # the id that stands for a masked token
block_diffusion_min_noise: 0.001  # the lowest rate
block_diffusion_canvas_policy: all_masked  # or seed_and_mask: a block's first token is never masked

# ---- Batches ----
per_device_batch_size: 12.0  # may be below 1
global_batch_size: null  # (new) rows a step, accumulation included, on any cluster. It sets per_device_batch_size.
eval_per_device_batch_size: 0.0  # 0: as for training
gradient_accumulation_steps: 1  # micro batches in a step
use_tunix_gradient_accumulation: false  # true: each next() gives one micro batch
expansion_factor_real_data: -1.0  # N: one host in N reads. 1 or less: every host reads.
batch_layout: trained  # (new) trained: real rows only. loaded: MaxText's loaded rows, real ones first, the rest -1.
enable_rampup_batch_size: false  # true: the batch grows in stages at the start of the run
per_device_batch_size_start: 4.0  # in the first stage
per_device_batch_size_increment: 2.0  # from one stage to the next
global_rampup_samples: 500  # rows in all the stages together

# ---- Order, mixtures and the end (docs/mixtures.md) ----
enable_data_shuffling: true  # false: one fixed order
data_shuffle: block  # (new) global: record by record, for formats with an index; stream: the data is shuffled already, so unpack nothing
data_shuffle_seed: 0  # decides the order of every epoch
num_epoch: 1  # passes over the data
steps: 150001  # the trainer's; `plan`, `benchmark` and `converge` read it, and the iterator does not stop at it
skip_steps: null  # (new) [[first, last], ...]: the batches of these steps, counted from 0, are passed over
# A source may have its own columns, tokenize, transforms, task, filters, exclude, holdout, split and long_records.
# Its task may be prompts, fim turns on fill-in-the-middle, and min_tokens and max_tokens keep documents by length.
# Its format, compression, delimiter, quoting and field say how its files are written, where their names cannot.
mixture: null  # (new) {name: {path, weight or repetitions, ...}}, or a YAML or JSON file with that
grain_train_mixture_config_path: ""  # MaxText's name for such a file
mixture_unit: null  # (new) rows or documents. null: rows for `mixture` and token files; else documents.
mixture_interpolation: step  # (new) or linear: between the steps of a weight
stop_criterion: first_dataset_exhausted  # (new) or all_datasets_exhausted, cycle_until_all_datasets_exhausted, cycle_forever
end_of_data: redistribute  # (new) or stop_first: end a little early, while batches still mix fully
drop_remainder: false  # (new) true: a last batch that is not full is dropped
generate_padding_batch_train: false  # true: empty batches follow the end
generate_padding_batch_eval: false  # true: empty batches follow, up to eval_steps
eval_interval: -1  # above 0: there is an evaluation iterator
eval_steps: -1  # above 0: it ends after this many batches
eval_sets: null  # (new) several named sets, written as `mixture` is
allow_eval_overlap: false  # (new) true: training may read evaluation's files, or what another source holds out
allow_data_restart: false  # (new) lets `input-pipeline maxtext` go on from a checkpoint whose data cannot resume

# ---- Mesh ----
# The axes of the mesh, and those over which the rows of a batch are sharded.
mesh_axes: [diloco, data, stage, fsdp, fsdp_transpose, context, context_usp_ulysses, context_autoregressive, tensor,
            tensor_sequence, expert, autoregressive]
data_sharding: [[data, stage, fsdp, fsdp_transpose, context, context_usp_ulysses, context_autoregressive, tensor,
                 tensor_sequence, expert, autoregressive]]
# Each axis has ici_<axis>_parallelism within a slice, and dcn_<axis>_parallelism across slices. The others are 1.
ici_fsdp_parallelism: -1  # -1: all that is left
dcn_data_parallelism: -1  # -1: all the slices that are left
num_slices: -1  # -1: as the devices say
shard_mode: auto  # or explicit: the type of the mesh's axes
allow_split_physical_axes: false  # lets JAX split an axis of the torus to fit the mesh
