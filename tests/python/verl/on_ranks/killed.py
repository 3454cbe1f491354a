"""killed.py MODEL FOLDER: of two engines, one loses its first rank and the other its second."""

import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file
from support import trainer

import lockstep

model, folder = map(Path, sys.argv[1:])
engine = lockstep.VerlEngine(trainer.make_mesh(dp=2, tp=2)["tp"], model_path=model)
rank = dist.get_rank()
(folder / f"{rank}.pid").write_text(str(os.getpid()))
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun must not be what ends the survivors.
dist.barrier()


def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)


def stream():
    for index, item in enumerate(load_file(model / "model.safetensors").items()):
        if (rank, index) == (3, 4):
            die()
        yield item


try:
    if rank < 2:
        engine.generate(input_ids=[1, 2, 3], custom_logit_processor=die)
    else:
        engine.update_weights_from_tensor(stream())
except (lockstep.CommError, lockstep.EngineError) as error:
    (folder / f"{rank}.error").write_text(str(error))
