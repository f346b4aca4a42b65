"""What `pip install instep` brings is enough, without the extras and the tools of development."""

import sys

from helpers import run, script


def test_every_public_name_loads_and_a_model_trains():
    program = script("""
        import sys

        sys.modules.update(dict.fromkeys("ray psutil pytest hypothesis pandas tensorboard".split()))
        import instep
        import instep.tools.cli.doctor, instep.tools.cli.main, instep.tools.verification.subject
        import keras
        import numpy as np

        for owner in (instep, instep.zoo):
            for name in owner.__all__:
                getattr(owner, name)
        with instep.create_strategy().scope():
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile("sgd", "mse")
        print(model.train_on_batch(np.ones((2, 1)), np.full((2, 1), 3.0)))
        instep.ParameterServerStrategy()
    """)
    done = run([sys.executable, program], code=1)
    assert float(done.stdout) == 9 and 'pip install "ray>=2.61,<2.62" psutil' in done.stderr
