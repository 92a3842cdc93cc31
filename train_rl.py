"""Reinforcement learning through Megatron's own training loop. `megatron-rl train` runs this file."""

from megatron_rl.cli.train import prepared_run


def main() -> None:
    with prepared_run() as (config, trainer, store):
        # Imported here, so that --help is quick and Megatron's import warnings go to the log.
        from megatron.core.enums import ModelType
        from megatron.training import pretrain

        from megatron_rl.training.step import forward_step

        pretrain(
            config,
            None,  # no dataset: the trainer collects rollouts
            ModelType.encoder_or_decoder,
            forward_step,  # one bin → (log-probs, loss_func)
            next_train_iterator=trainer.next_train_iterator,  # rollouts → advantages → bins
            tensor_metric_observer=trainer.before_optimizer_step,
            run_eval=trainer.evaluate,
            callbacks=[trainer],
            run_train_loop_without_updates=trainer.settings.only_collects,
            suppress_microbatch_rampup_handling=True,  # the number of bins changes from step to step
            build_tokenizer=False,  # already built, to check the prompts before any weights load
            store=store,
        )


if __name__ == "__main__":
    main()
