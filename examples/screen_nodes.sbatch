#!/bin/bash
# Screen an allocation, and train on the nodes that pass. Ask for a few more nodes than the job needs.
#SBATCH --nodes=18 --gpus-per-node=8 --exclusive --no-kill

results=screening-$SLURM_JOB_ID  # on a file system that the nodes share

timeout 600 srun --ntasks-per-node=1 --no-kill gpucal check --level burn --min-gpus 8 --out-dir "$results" --exit-zero
gpucal fleet "$results" --expect "$SLURM_JOB_NODELIST" --wait 30s

if [ "$(wc -l < "$results/passing_nodes.txt")" -lt 16 ]; then
  echo "Too few nodes passed: see $results/fleet_report.html" >&2
  exit 1
fi
srun --nodes=16 --nodelist="$(head -n 16 "$results/passing_nodes.txt" | paste -sd,)" python train.py
