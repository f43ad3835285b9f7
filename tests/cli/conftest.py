from tests.release.conftest import document, host_result, tuned

__all__ = ["document", "host_result", "tuned"]
