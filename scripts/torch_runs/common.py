"""What the runs of scripts/measure-torch share. Importing it joins the job."""

import atexit

import torch

import ssp_coll

comm = ssp_coll.init()
torch.distributed.init_process_group("gloo")
atexit.register(torch.distributed.destroy_process_group)


def say(line):
    if comm.rank == 0:
        print(line, flush=True)


say(f"# {comm.size} ranks on {comm.transport}, torch {torch.__version__}")
