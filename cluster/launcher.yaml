# Ray's cluster launcher, for machines that you reach by SSH. Put in your addresses and user, then
# from the checkout:
#
#   ray get-auth-token --generate
#   ray up cluster/launcher.yaml
#   ray exec cluster/launcher.yaml 'RAY_ADDRESS=auto python ~/rayloader/examples/ray_train.py /shared/runs/demo --ranks 2'
#   ray down cluster/launcher.yaml
#
# Every machine needs the same Python, and must see /shared.
cluster_name: rayloader
auth_mode: token  # `ray up` copies your token to every node

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
min_workers: 2
max_workers: 2

file_mounts:
  ~/rayloader: .
rsync_exclude: ["**/.git", "**/.venv"]
setup_commands:
  - cd ~/rayloader && pip install ".[torch]" "ray[default,train]==2.61.0"

head_start_ray_commands:
  - >-
    ulimit -n 65536; ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
