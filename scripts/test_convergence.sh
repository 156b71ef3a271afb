#!/usr/bin/env bash
# The convergence test for a pod. Run it on every host, with input_pipeline[converge] installed:
#
#   scripts/test_convergence.sh base_output_directory=gs://bucket/runs run_name=check1 loss_threshold=5.5 \
#       dataset_type=grain grain_train_files=... grain_eval_files=... tokenizer_path=... global_batch_size=256
#
# To resume on another number of hosts, run with PHASES="all quarter killed" on one pod, and with
# PHASES="resumed report" on another. With no arguments it runs on local hosts and the demo's data.
set -euo pipefail
arguments=()
for argument in "$@"; do
    case $argument in
        loss_threshold=* | LOSS_THRESHOLD=*) arguments+=(--loss-threshold "${argument#*=}") ;;
        *) arguments+=("$argument") ;;
    esac
done
converge=("${PYTHON:-python3}" -m input_pipeline converge ${arguments[@]+"${arguments[@]}"})
names_data=' (dataset_type|grain_train_files|grain_train_mixture_config_path|mixture|hf_path|dataset_name)[.=]'
[[ " $* " =~ $names_data || ${1:-} == *.y*ml ]] || exec "${converge[@]}"

for phase in ${PHASES:-all quarter killed resumed report}; do
    echo "== $phase"
    # The killed phase ends with SIGKILL. If it fails in any other way, the report says so.
    "${converge[@]}" --phase "$phase" || [ "$phase" = killed ]
done
