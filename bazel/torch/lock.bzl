"""Written by scripts/pin_torch.py, which keeps the CUDA headers as they are. One set suits every release."""

CUDA_HEADERS = {"pins": {"nvidia-cuda-crt===13.0.88": "2c8043c7c9e02492716426e9919fc78d2c5b3b2a7a768a88e952676b08aa55a4", "nvidia-cuda-runtime===13.0.96": "7f82250d7782aa23b6cfe765ecc7db554bd3c2870c43f3d1821f1d18aebf0548"}, "pip_options": ["--python-version=3.11", "--platform=manylinux2014_x86_64"]}

WHEELS = {
    "2.6": {
        "linux_x86_64": {"version": "2.6.0", "sha256": "7979834102cd5b7a43cc64e87f2f3b14bd0e1458f06e9f88ffa386d07c7446e1", "cuda": True, "cxx11_abi": False, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.6.0", "sha256": "ccbd0320411fe1a3b3fec7b4d3185aa7d0c52adac94480ab024b5c8f74a0bf1d", "cuda": False, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.7": {
        "linux_x86_64": {"version": "2.7.1", "sha256": "06eea61f859436622e78dd0cdd51dbc8f8c6d76917a9cf0555a333f9eac31ec1", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.7.1", "sha256": "236f501f2e383f1cb861337bdf057712182f910f10aeaf509065d54d339e49b2", "cuda": False, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.8": {
        "linux_x86_64": {"version": "2.8.0", "sha256": "c12fa219f51a933d5f80eeb3a7a5d0cbe9168c0a14bbb4055f1979431660879b", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.8.0", "sha256": "220a06fd7af8b653c35d359dfe1aaf32f65aa85befa342629f716acb134b9710", "cuda": False, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.9": {
        "linux_x86_64": {"version": "2.9.1", "sha256": "d033ff0ac3f5400df862a51bdde9bad83561f3739ea0046e68f5401ebfa67c1b", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.9.1", "sha256": "62b3fd888277946918cba4478cf849303da5359f0fb4e3bfb86b0533ba2eaf8d", "cuda": False, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.10": {
        "linux_x86_64": {"version": "2.10.0", "sha256": "ac5bdcbb074384c66fa160c15b1ead77839e3fe7ed117d667249afce0acabfac", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.10.0", "sha256": "3282d9febd1e4e476630a099692b44fdc214ee9bf8ee5377732d9d9dfe5712e4", "cuda": False, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.11": {
        "linux_x86_64": {"version": "2.11.0", "sha256": "7aa2f9bbc6d4595ba72138026b2074be1233186150e9292865e04b7a63b8c67a", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.11.0", "sha256": "d91aac77f24082809d2c5a93f52a5f085032740a1ebc9252a7b052ef5a4fddc6", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.12": {
        "linux_x86_64": {"version": "2.12.1", "sha256": "6e29e7e74d05bda7d955c75e99459f878ebd970ef851b4057edbd3b34a5eb4a3", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.12.1", "sha256": "107df6888624bdea41508f9aeb6149d9333c737a5530ceecb56c904e811369ae", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.13": {
        "linux_x86_64": {"version": "2.13.0", "sha256": "60fcdcb2f3876e21146cb4524ef06397d727ca9ad5f020818547e25075fe3cb7", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.13.0", "sha256": "092790c696a760c729fd5722835f50b9d81fd7c8f141571f3f3cf4081a8f664c", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.14": {
        "linux_x86_64": {"version": "2.14.1", "sha256": "305a61f61f35f128579f299c5bd33d475f6a01c6307336139632e30856c4854d", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.14.1", "sha256": "ef1276fd07adb8d463ac402a24ea7482e45c9a42df8ebdac211aa757779200ba", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.15": {
        "linux_x86_64": {"version": "2.15.0", "sha256": "48c2d861134c0b5697c7602cb5ffa68f62a2989fdcd1717e593356f67996ca1e", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.15.0", "sha256": "58ce2ebfb3430941353109a85be63ee8e941da22f13daa2c43344eeb51c81e06", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
    "2.16": {
        "linux_x86_64": {"version": "2.16.0", "sha256": "0e50a896653ab77ee572147f240692a7917c12ee4834c94c83592ef5767cce55", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux1_x86_64"]},
        "linux_aarch64": {"version": "2.16.0", "sha256": "ff40f0af28a434d5e28112e9d3809b7811fe6ba576129822064e1afb56a1feae", "cuda": True, "cxx11_abi": True, "pip_options": ["--python-version=3.11", "--platform=manylinux_2_28_aarch64"]},
    },
}
