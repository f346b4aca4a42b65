"""The mistakes that a verification can name, each with its repair."""

import enum


class Cause(enum.Enum):
    """A value is the cause and the repair."""

    AVERAGED_PER_REPLICA = (
        "Each replica averages the loss over its own rows, and their gradients are added up.",
        "Compute one loss for each row, and return instep.compute_average_loss(losses), which divides by the rows of "
        "all replicas.",
    )
    LOSS_OF_UNEQUAL_PIECES = (
        "Each replica averages the loss over its own rows, so a short piece of a batch weighs as much as a long one.",
        "Compute one loss for each row, and return instep.compute_average_loss(losses). Sum the gradients over the "
        "replicas, and divide nothing by their number.",
    )
    DIVIDED_TWICE = (
        "The loss is divided by the number of replicas once too often.",
        "Leave out that division. instep.compute_average_loss, a Keras loss object and a model's own train_step count "
        "the rows of all replicas already.",
    )
    SCALED_BY_THE_REPLICAS = (
        "The step computes on the global batch, as one device does, and yet its loss, its gradients or its learning "
        "rate depend on the number of replicas.",
        "Leave num_replicas_in_sync out of the step and of its optimizer. A mean over the rows is that of the global "
        "batch already.",
    )
    PER_REPLICA_DIVISOR = (
        "The per-replica batch size is used as the global one, to average the loss.",
        "Leave global_batch_size out of instep.compute_average_loss, or give it the global batch size.",
    )
    REGULARISER = (
        "A regulariser is counted once for each replica, or is otherwise not shared out between them.",
        "Add instep.scale_regularization_loss(penalty) to the loss, where the penalty is model.losses or any term that "
        "does not depend on the rows.",
    )
    SUMMED_TWICE = (
        "The gradients are reduced twice. instep.value_and_grad has summed them over the replicas already.",
        "Leave out the second all_reduce or reduce, or give instep.value_and_grad reduce=False.",
    )
    TOO_LARGE = (
        "Each replica averages the loss over its own rows, or else the gradients are reduced twice.",
        "Return instep.compute_average_loss(losses), and sum the gradients once. instep.value_and_grad does that.",
    )
    NOT_SUMMED = (
        "The gradients are never summed over the replicas: they are averaged, or each replica applies its own.",
        'Leave reduce=False out of instep.value_and_grad, or all_reduce the gradients with "sum" before you use them.',
    )
    GRADIENTS_DIVIDED = (
        "The gradients are divided by the number of replicas, though the loss is averaged over all their rows already.",
        "Apply the gradients as instep.value_and_grad returns them.",
    )
    CHANGED_BEFORE_THE_SUM = (
        "Each replica clips or otherwise changes its own gradients, or some of them are never summed.",
        "Leave reduce=False out of instep.value_and_grad, and clip what it returns.",
    )
    ROWS_MEET = (
        "The step depends on how the rows are divided. Its own code may compare rows with each other, each "
        "replica may add a term that has no rows, or the code may use the replica's id, their number or random keys of "
        "its own.",
        "Join the rows first with get_replica_context().all_gather, and scale a loss of the whole batch with "
        "instep.scale_regularization_loss. Average one that has a value for each row with instep.compute_average_loss. "
        'To divide by a count of tokens or a sum of weights, first all_reduce that with "sum".',
    )
    NOT_FINITE = (
        "A replica computes NaN or infinity from its piece of the batch, as a variance of one row or a mean of none.",
        "Sum over the rows on each replica, and divide after all_reduce. instep.compute_average_loss does that.",
    )
    SMALL_BATCHES = (
        "The per-replica batch size is used as the global one.",
        "Give the global batch size to fit, or to the dataset of distribute_dataset. They split each batch themselves.",
    )
    LARGE_PIECES = (
        "The global batch size is used as the per-replica one, so a step takes more rows on more replicas.",
        "In an input function, batch by context.get_per_replica_batch_size(global_batch_size). Elsewhere, give each "
        "replica only its share of the global batch.",
    )
    GROWING_BATCHES = (
        "The global batch size grows with the replicas, so each count of them trains another model.",
        "Choose one global batch size. If it is meant to grow, verify the program with that size fixed.",
    )
    SHORT_EPOCHS = (
        "The length of an epoch depends on the replicas, as when the global batch size is taken for a per-replica one.",
        "Divide the rows by the global batch size alone, which is that of the dataset that you give to fit.",
    )
    SAME_ROWS = (
        "Several workers or replicas read the same rows.",
        "Use strategy.distribute_dataset. In an input function, call dataset.shard(context.num_input_pipelines, "
        "context.input_pipeline_id) before any shuffle. If you cut the pieces yourself, give each replica other rows "
        "of one order, which on several workers needs keras.utils.set_random_seed.",
    )
    DROPPED_ROWS = (
        "The workers or the replicas drop some rows between them.",
        "Give strategy.distribute_dataset the whole data. In an input function, shard once, by "
        "dataset.shard(context.num_input_pipelines, context.input_pipeline_id), and keep the rows that are left over.",
    )
    OTHER_DATA = (
        "The workers give different data where each must give the same global batches.",
        "Call keras.utils.set_random_seed before you make the data, and do not shard it. For data that is sharded by "
        "worker, use strategy.distribute_datasets_from_function.",
    )
    MEAN_OF_UNEQUAL_PIECES = (
        "A metric is averaged over unequal pieces: each replica's mean counts the same, however many rows it has.",
        'Give a metric one value for each row, or its rows as sample_weight. Reduce rows with strategy.reduce("mean", '
        "values, axis=0).",
    )
    MEAN_OF_SHARES = (
        "A metric or a result averages values that are the replicas' shares of a total, such as a scaled loss.",
        'Add the shares with strategy.reduce("sum", ...), and give a metric that sum, or one value for each row.',
    )
    SUM_OF_MEANS = (
        "A metric or a result adds up what each replica has averaged or counted by itself.",
        'Return one value for each row, and use strategy.reduce("mean", values, axis=0), or scale them with '
        "instep.compute_average_loss. Count steps outside strategy.run.",
    )
    OWN_ROWS_ONLY = (
        "A metric or a result is computed from one replica's rows at a time, and those values do not combine.",
        'Return the rows, and compute it after strategy.gather, or use strategy.reduce("mean", values, axis=0).',
    )
    SETTINGS = (
        "The learning rate or another setting of the optimizer depends on the number of replicas.",
        "Use the same on any number. The global batch is the same, so nothing needs scaling.",
    )
    ASSIGNED = (
        "The program assigns a value that depends on the number of replicas, or on which of them computes it.",
        'Check the variable\'s aggregation: "sum" for the replicas\' shares, and "mean" for equal values. Compute it '
        "from values that are reduced over all replicas.",
    )
    COMMON_NOISE = (
        "The replicas draw random numbers for their rows from one key, so each gets the same, or from keys that one "
        "device would not have.",
        "Draw with keras.random and a SeedGenerator, which gives each replica its rows of one device's numbers, or "
        "use jax.random.fold_in(key, context.replica_id_in_sync_group).",
    )
    OTHER_ROWS = (
        "A worker makes its rows from something of its own, such as the statistics, the vocabulary or the shuffle of "
        "its shard.",
        "Prepare the data from all of it, with one seed, and shard last. Keep inputs and labels in one dataset.",
    )
    OTHER_LENGTH = (
        "The number of steps or epochs depends on the number of replicas.",
        "Use the same on any number. A step takes the global batch, however many replicas share it.",
    )
    IN_PYTHON = (
        "The program computes this figure from one replica's or one worker's part, or with their number.",
        "Combine the replicas with strategy.reduce, with axis=0 for rows, or with strategy.gather. local_results has "
        "only this worker's parts, and a count of rows needs no factor for the replicas.",
    )
    FAILS = ("It fails only when it is spread.", "Repair that error, and verify again.")

    @classmethod
    def of_error(cls, message: str) -> "Cause | None":
        """The mistake that instep itself has refused with this message."""
        known = {
            "already summed over the replicas": cls.SUMMED_TWICE,
            "The replicas assign different values": cls.NOT_SUMMED,
            "The workers' data differ": cls.OTHER_DATA,
        }
        return next((cause for words, cause in known.items() if words in message), None)
