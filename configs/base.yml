# Every key of input_pipeline, with its default. Start a config of your own with `base_config: base.yml`.
# Keys marked (new) are not MaxText's. docs/configuration.md says how a config is resolved.

# ---- Data (docs/formats.md) ----
dataset_type: synthetic  # synthetic, grain (files), tfds, hf, olmo_grain or c4_mlperf. If unset, it follows from the keys that name data.
grain_train_files: ""  # a file, folder or pattern, on disk or at a URL; a blend such as "a*,0.3;b*,0.7"; or a grain.MapDataset
grain_eval_files: ""  # the same, for evaluation
grain_file_type: arrayrecord  # or tfrecord, parquet, arrow, jsonl, csv, tsv, text, tar, mmap, mmap_npy, npy. With the default, file names decide.
train_data_columns: [text]  # the columns to read: one for pre-training, more for SFT and DPO
eval_data_columns: [text]  # the same, for evaluation. If unset, it follows train_data_columns.
tokenize_train_data: true  # false: the column holds ids, which get no BOS or EOS
tokenize_eval_data: true  # the same, for evaluation. If unset, it follows tokenize_train_data.
train_transforms: []  # (new) Grain Map, RandomMap and Filter transforms or their dotted names, run before tokenizing
eval_transforms: []  # (new) the same, for evaluation
train_filters: []  # (new) keep the records that meet every [column, operator, value] in this list (docs/selection.md)
eval_filters: []  # (new) the same, for evaluation
train_exclude: null  # (new) {column: id, values: FILE} turns the listed documents into padding. No other document moves.
holdout: 0.0  # (new) the share of each source to keep out of training. It is evaluated, unless other evaluation data is named.
new_files: error  # (new) what a resume does with files that were added since the save: error, ignore or next_epoch
max_bad_records: 0  # (new) how many unreadable records may be skipped
data_stall_timeout_s: 600  # (new) seconds that a reader may make no progress before every host raises an error (docs/storage.md)
data_worker_processes: auto  # (new) worker processes on each host that reads. auto starts them as needed; 0 uses only threads.
data_memory_budget_mb: null  # (new) memory for a reading host's rows and buffers. null means 1,000, plus 32 for each worker.
data_scratch_dir: ""  # (new) a local folder for unpacked copies of files such as one large .gz. Empty means the temporary folder.
data_exchange: auto  # (new) how rows reach their devices: auto, staged or all_reduce. It never changes a batch.
vocab_size: 32000  # synthetic ids are below this. If you set it, an id at or above it in real data is an error.

# dataset_type=tfds
dataset_path: ""  # the folder that holds prepared data sets
dataset_name: c4/en:3.1.0  # name/config:version
eval_dataset_name: c4/en:3.1.0  # the same, for evaluation
train_split: train  # the split to read. A slice such as train[:10%] also works for plain files and dataset_type=hf.
eval_split: validation  # the same, for evaluation

# dataset_type=hf
hf_path: ""  # a Hub name[@revision], a folder, or a format (parquet, json, csv, text, arrow) for the files named below
hf_name: ""  # the name of the data set's config, such as en
hf_data_dir: ""  # a folder within the data set
hf_train_files: ""  # patterns of the files to train on, instead of train_split
hf_eval_files: ""  # the same, for evaluation
hf_eval_split: ""  # the split to evaluate on. Empty means eval_split.
hf_access_token: ""  # empty means the variable HF_TOKEN. The token never reaches a log or a checkpoint.

# grain_file_type=mmap and npy
mmap_eod_id: 0  # the id that ends a document. If unset, npy files take the EOS of tokenizer_path, if there is one.
reset_attention_mask: true  # start a new segment after each document, so that attention does not cross documents
eod_mask_loss: false  # true: no loss where the input token is mmap_eod_id
mmap_split_sentences: false  # true: the index lists sentences, which are joined into documents
packing_max_segments_per_sample: 25  # a segment shorter than the row length divided by this joins the next one. 0 turns that off.
token_dtype: ""  # (new) the type of the ids in files with no header, such as uint16

# grain_file_type=mmap_npy, dataset_type=olmo_grain and c4_mlperf (docs/maxtext-data.md)
mmap_npy_split: ""  # shares of the documents, such as 99,1: the first is for training, and the second for evaluation
blend_index_dir: ""  # a folder with Megatron's dataset_index.npy and dataset_sample_index.npy
olmo_index_path: ""  # the JSON index of the token files
olmo_path_remap_from: ""  # a prefix of the paths in the index, to be replaced
olmo_path_remap_to: ""  # the prefix that replaces it
olmo_apply_ngram_filter: true  # rows with long repeats carry no loss
use_stream_chunking: null  # true: c4_mlperf cuts rows from one stream of tokens. null means true if the data holds ids.

# ---- Tokenizer (docs/tokenizers.md) ----
tokenizer_path: ""  # a file, folder, URL or Hub name[@revision]. Empty means the Llama 2 tokenizer of an installed MaxText.
tokenizer_type: sentencepiece  # or tiktoken (Llama 3), huggingface. If unset, it follows from tokenizer_path.
tokenizer_backend: auto  # (new) auto uses a faster library if it is installed and gives the same ids; reference never does
add_bos: true  # put the tokenizer's BOS before each text
add_eos: true  # put the tokenizer's EOS after each text

# ---- Rows ----
max_target_length: 2048  # tokens in a row
# What to do with a record that is longer than a row (docs/long-records.md).
# auto splits text and ids, and refuses chats and pairs.
long_records: auto  # (new) or split, truncate, whole_turns, drop, error
use_truncation: null  # MaxText's key. true means long_records=truncate, and false means auto.
packing: true  # false: one document a row. If unset, it is false for DPO, images and block diffusion.
grain_packing_type: first_fit  # first_fit and best_fit keep documents whole; concat_then_split fills every row
max_segments_per_seq: -1  # the most documents in one row. 0 or less means no limit.
mask_document_boundaries: true  # (new) false: as in MaxText, a document's last token is trained to predict the next one's first
add_source_column: false  # (new) adds `source` to the batch: each row's index in the iterator's source_names
extra_columns: []  # (new) more columns of the data to put in the batch: a list of names, or {name: int32, float32 or any}

# ---- Fine-tuning (docs/fine-tuning.md) ----
use_sft: false  # records are conversations
sft_train_on_completion_only: false  # true: only the assistant's replies carry loss
chat_template: ""  # a Jinja template to use instead of the tokenizer's own
chat_template_path: ""  # a file with such a template
chat_template_kwargs: {}  # (new) variables for the template; a data column of this name overrides them for a record
chat_ignore: []  # (new) parts of a chat that the template may leave out, such as reasoning, tools or system
formatting_func_path: ""  # the dotted name of a function that turns a record into messages
formatting_func_kwargs: {}  # more arguments for that function
use_dpo: false  # records are pairs of a chosen and a rejected reply
dpo:
  max_prompt_length: null  # the most tokens in a pair's prompt. null means half of max_target_length.

# ---- Images, distillation and diffusion (docs/maxtext.md) ----
use_multimodal: false  # records are a prompt, a response and images, for the installed MaxText's model_name
train_image_column: [image]  # the column or columns with the images
eval_image_column: [image]  # the same, for evaluation. If unset, it follows train_image_column.
is_offline_distillation: false  # records are rows with a teacher's top_k_logits and top_k_indices
training_objective: causal_lm  # or block_diffusion
causal_block_size: 32  # tokens in a block. They are all masked at the same rate.
block_diffusion_mask_id: -1  # the id that stands for a masked token
block_diffusion_min_noise: 0.001  # the lowest rate of masking
block_diffusion_canvas_policy: all_masked  # or seed_and_mask: a block's first token is never masked

# ---- Batches ----
per_device_batch_size: 12.0  # rows for each device in a micro batch. It may be below 1.
global_batch_size: null  # (new) rows in an optimizer step, on any number of devices. It overrules per_device_batch_size.
eval_per_device_batch_size: 0.0  # 0 means the same as for training
gradient_accumulation_steps: 1  # micro batches in a step
use_tunix_gradient_accumulation: false  # true: each next() gives one micro batch
expansion_factor_real_data: -1.0  # with N, one host in N reads data for all. With 1 or less, every host reads.
batch_layout: trained  # (new) trained: only real rows. loaded: MaxText's larger shape, with real rows first and the rest -1.
enable_rampup_batch_size: false  # true: the batch grows in stages at the start of the run
per_device_batch_size_start: 4.0  # per_device_batch_size in the first stage
per_device_batch_size_increment: 2.0  # how much it grows from one stage to the next
global_rampup_samples: 500  # rows in all the stages together

# ---- Order, mixtures and the end (docs/mixtures.md) ----
enable_data_shuffling: true  # false: every epoch has the same unshuffled order
# block shuffles runs of consecutive records. global shuffles single records, and needs a format with an index.
# stream is like block, but says that the files are shuffled already, so none is unpacked (docs/formats.md).
data_shuffle: block  # (new) block, global or stream
data_shuffle_seed: 0  # decides the order of every epoch
num_epoch: 1  # passes over the data
steps: 150001  # the trainer's steps. `plan`, `benchmark`, `converge` and mmap_npy use it, but it does not end the iterator.
skip_steps: null  # (new) [[first, last], ...] skips the batches of these steps, counted from 0
# A source of a mixture may set these keys for itself:
#   what to read: columns, tokenize, transforms, split, data_shuffle
#   how its files are written: format, compression, delimiter, quoting, field
#   which records to keep: filters, exclude, holdout, min_tokens, max_tokens, long_records
#   what to make of them: task (such as prompts), fim (fill-in-the-middle)
mixture: null  # (new) {name: {path, weight or repetitions, ...}}, or a YAML or JSON file that holds such a mapping
grain_train_mixture_config_path: ""  # MaxText's key for such a file
mixture_unit: null  # (new) what weights count: rows or documents. null means rows for `mixture` and token files, else documents.
eval_mixture_unit: null  # (new) the same for evaluation. null follows mixture_unit. Held-out parts always mix by rows.
mixture_interpolation: step  # (new) how a weight moves between the points of its schedule: step or linear
# When a mixture ends, and whether a source that has run out starts again.
stop_criterion: first_dataset_exhausted  # (new) or all_datasets_exhausted, cycle_until_all_datasets_exhausted, cycle_forever
end_of_data: redistribute  # (new) or stop_first, which ends an epoch a little early, while its batches are still well mixed
drop_remainder: false  # (new) true: a last batch that is not full is dropped
generate_padding_batch_train: false  # true: after the data ends, give batches of padding instead of stopping
generate_padding_batch_eval: false  # true: the same for evaluation, up to eval_steps
eval_interval: -1  # the trainer's steps between evaluations. There is an evaluation iterator only if it is above 0.
eval_steps: -1  # if above 0, evaluation ends after this many batches
eval_sets: null  # (new) several named evaluation sets, written like `mixture`
allow_eval_overlap: false  # (new) true: training may read evaluation's files, or what another source holds out
allow_data_restart: false  # (new) true: `input-pipeline maxtext` restarts the data if a checkpoint's data state cannot resume

# ---- Mesh ----
# The axes of the mesh, and those over which the rows of a batch are sharded.
mesh_axes: [diloco, data, stage, fsdp, fsdp_transpose, context, context_usp_ulysses, context_autoregressive, tensor,
            tensor_sequence, expert, autoregressive]
data_sharding: [[data, stage, fsdp, fsdp_transpose, context, context_usp_ulysses, context_autoregressive, tensor,
                 tensor_sequence, expert, autoregressive]]
# An axis's size is ici_<axis>_parallelism within a slice, and dcn_<axis>_parallelism across slices.
# Those that are not listed here are 1 by default.
ici_fsdp_parallelism: -1  # -1 takes all the devices of a slice that the other axes leave
dcn_data_parallelism: -1  # -1 takes all the slices that the other axes leave
num_slices: -1  # -1 detects the number from the devices
shard_mode: auto  # the type of the mesh's axes: auto or explicit
allow_split_physical_axes: false  # lets JAX split an axis of the torus to fit the mesh
