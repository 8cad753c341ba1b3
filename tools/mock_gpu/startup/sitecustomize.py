"""Python imports this as it starts, in each process that runs on the mock."""

from mock_gpu.stand_ins import install


install()
