pytest_plugins = ["tests.gpu_fixtures"]
