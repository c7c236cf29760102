# Copy this to mine/cluster/mysite.yaml, fill in your site's names, and use: --config-dir mine cluster=mysite
name: slurm
partition: gpu
account: my-lab
gpu_type: h100
gpus_per_node: 8
cpus_per_task: 8
mem_gb: 900
timeout_min: 480
signal_seconds: 300 # time enough for a step and a checkpoint
max_parallel: 4
setup:
  - module load cuda
sbatch:
  mail-type: FAIL
