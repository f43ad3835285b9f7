from tests.release.conftest import stock as stock
