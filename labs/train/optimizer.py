"""Megatron's DDP, optimizer and scheduler, set up from a TrainConfig."""

import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import (
    DistributedOptimizer,
    OptimizerConfig,
    get_megatron_optimizer,
    get_mup_config_overrides,
    get_standard_config_overrides,
)
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from labs.spec.speed import Speed
from labs.train.config import TrainConfig


def replicate(models: list[Any], config: TrainConfig, speed: Speed) -> list[Any]:
    replicas = []
    for model in models:
        # Only the first stage is waited for. The others reduce in the pipeline's bubble anyway.
        in_buckets = speed.overlap_grad_reduce and model.pre_process
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=config.use_distributed_optimizer,
            overlap_grad_reduce=speed.overlap_grad_reduce,
            overlap_param_gather=speed.overlap_param_gather,
            bucket_size=config.ddp_bucket_size,
        )
        layout = None
        if config.use_distributed_optimizer:
            layout = DistributedOptimizer.compute_full_param_layout(
                list(model.parameters()),
                config.ddp_bucket_size if in_buckets else None,
                parallel_state.get_data_parallel_world_size(with_context_parallel=True),
                ddp_config,
                expert_data_parallel_world_size=parallel_state.get_expert_data_parallel_world_size(),
            )
        replicas.append(
            DistributedDataParallel(
                model.config, ddp_config, model, not in_buckets, full_param_layout=layout
            )
        )
    if speed.overlap_grad_reduce:  # keeps all but the last micro-batch from starting it
        pauses = [replica.no_sync for replica in replicas]
        models[0].config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
    return replicas


def build_optimizer(replicas: list[Any], config: TrainConfig, speed: Speed) -> Any:
    megatron_config = replicas[0].config
    fp16 = megatron_config.params_dtype == torch.float16
    optimizer_config = OptimizerConfig(
        optimizer="adam",
        lr=config.lr,
        min_lr=config.final_lr,
        weight_decay=config.weight_decay,
        adam_beta1=config.adam_beta1,
        adam_beta2=config.adam_beta2,
        adam_eps=config.adam_eps,
        clip_grad=config.clip_grad or math.inf,  # at 0 Megatron would not compute the norm
        use_distributed_optimizer=config.use_distributed_optimizer,
        overlap_param_gather=speed.overlap_param_gather,
        params_dtype=megatron_config.params_dtype,
        bf16=megatron_config.bf16,
        fp16=fp16,
        loss_scale=config.loss_scale if fp16 else None,
        initial_loss_scale=config.initial_loss_scale,
        min_loss_scale=config.min_loss_scale,
        loss_scale_window=config.loss_scale_window,
        hysteresis=config.hysteresis,
        timers=megatron_config.timers,
    )
    # Any overrides replace the standard ones, which keep weight decay off the biases.
    overrides = get_standard_config_overrides(optimizer_config)
    overrides |= get_mup_config_overrides(optimizer_config, config.width_multiplier)
    optimizer = get_megatron_optimizer(optimizer_config, replicas, overrides)
    for group in optimizer.param_groups:
        group["fused"] = speed.fused_adam or None
    return optimizer


def build_scheduler(config: TrainConfig, optimizer: Any) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        optimizer,
        init_lr=config.lr_warmup_init,
        max_lr=config.lr,
        min_lr=config.final_lr,
        lr_warmup_steps=config.warmup_samples,
        lr_decay_steps=config.decay_samples,
        lr_decay_style=config.lr_decay_style,
        start_wd=config.weight_decay,
        end_wd=config.weight_decay,
        wd_incr_steps=config.decay_samples,
        wd_incr_style="constant",
        wsd_decay_steps=config.wsd_samples,
        lr_wsd_decay_style=config.lr_wsd_decay_style,
    )
