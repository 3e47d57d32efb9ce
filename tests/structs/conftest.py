from runtime.conftest import cache_folder, gpu  # noqa: F401
