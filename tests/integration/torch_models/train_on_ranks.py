"""One of two ranks of a LoRA run on a frozen base: train_on_ranks.py FOLDER RANK [MODEL]."""

import os
import sys

import peft
import torch
import transformers
from tiny_models import build

from xplinear import FrozenLinear
from xplinear.torch import freeze

folder, rank, *source = sys.argv[1:]
os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
torch.set_num_threads(1)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)

load = transformers.AutoModelForCausalLM.from_pretrained
model = load(*source, dtype=torch.bfloat16) if source else build("llama").bfloat16()
freeze(model, "int4")
FrozenLinear.thaw = None  # nothing may be expanded from here on
model = peft.prepare_model_for_kbit_training(model)
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))

tokens = torch.randint(3, 100, (8, 16), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": row, "labels": row} for row in tokens]
settings = {"per_device_train_batch_size": 1, "save_steps": 1, "use_cpu": True, "report_to": []}
for steps, resumes in ((2, False), (3, True)):
    arguments = transformers.TrainingArguments(folder, max_steps=steps, **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=resumes)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
torch.save(peft.get_peft_model_state_dict(model), f"{folder}/rank{rank}.pt")
torch.distributed.destroy_process_group()
