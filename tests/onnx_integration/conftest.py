import pytest

pytest.importorskip("onnxruntime").disable_telemetry_events()
