"""The checks of `make test-gpu`. Those not marked `kernels` also run on `harness.stand_in`."""
