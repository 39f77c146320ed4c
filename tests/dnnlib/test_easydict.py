import pickle

import dnnlib


def test_easydict_has_attributes_and_pickles_under_upstreams_name():
    options = dnnlib.EasyDict(a=1)
    options.b = 2
    del options.a
    assert not hasattr(options, "a") and b"dnnlib.util" in pickle.dumps(options)
    assert pickle.loads(pickle.dumps(options)).b == 2
