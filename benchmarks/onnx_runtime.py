"""Runs ONNX files in onnxruntime, in a subprocess whose environment lacks evorun.

EVORUN_ONNX_PYTHON names its interpreter, which needs onnxruntime and NumPy. The tests use this too.
"""

import os
import pickle
import subprocess
import sys
import time

import numpy as np

INTERPRETER = os.environ.get("EVORUN_ONNX_PYTHON")


class OnnxRuntime:
    """The client. It holds one session at a time, on one thread."""

    def __init__(self):
        command = [INTERPRETER, "-I", __file__]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.__exit__(*exception)

    def _call_worker(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        result = pickle.load(self.process.stdout)
        if isinstance(result, RuntimeError):
            raise result
        return result

    def load_model(self, content):
        """Return each input's type by name."""
        return self._call_worker("load_model", content)

    def run_model(self, inputs):
        """Return the outputs by name."""
        return self._call_worker("run_model", inputs)

    def measure_seconds(self, batches):
        """Return the CPU time of each of `batches`."""
        return self._call_worker("measure_seconds", batches)


class Worker:
    def load_model(self, content):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # errors are raised
        self.session = onnxruntime.InferenceSession(content, options)
        return {value.name: value.type for value in self.session.get_inputs()}

    def run_model(self, inputs):
        names = [value.name for value in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, inputs), strict=True))

    def measure_seconds(self, batches):
        times = [time.process_time()]
        for inputs in batches:
            self.session.run(None, inputs)
            times.append(time.process_time())
        return np.diff(times)


def convert_inputs(frame, formats):
    """Return the columns of `frame` in the types that docs/deployment.md gives."""
    inputs = {}
    for name, column_format in formats.items():
        values = frame[name]
        if column_format.kind == "number":
            inputs[name] = values.to_numpy(float, na_value=np.nan)
        elif column_format.kind == "date":
            times = values.astype("M8[us]").to_numpy()
            inputs[name] = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        else:
            inputs[name] = values.astype("str").fillna("").to_numpy(object)
    return inputs


def serve_requests():
    worker = Worker()
    while sys.stdin.buffer.peek(1):
        method, argument = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(worker, method)(argument)
        except Exception as error:
            result = RuntimeError(str(error))
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests()
