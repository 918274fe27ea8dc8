{
  description = "The tools that build and check mmgp";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.11";

  outputs =
    { self, nixpkgs }:
    let
      # The pinned compilers run on this system alone, and cross-compile from it.
      pkgs = nixpkgs.legacyPackages.x86_64-linux;

      python = pkgs.python3.withPackages (each: [ each.pip each.setuptools each.build each.pyelftools each.mypy ]);

      # nixpkgs' system bazelrc registers Java toolchains that need the real rules_java, and its launcher refuses a
      # .bazelversion other than its own.
      plainBazel = pkgs.writeShellScriptBin "bazel" ''
        export USE_BAZEL_VERSION=${pkgs.bazel_7.version}
        exec ${pkgs.bazel_7}/bin/bazel --nosystem_rc --server_javabase=${pkgs.jdk21_headless} "$@"
      '';

      # conda-forge's compilers and PyPI's wheels expect /lib64/ld-linux-x86-64.so.2 and /usr/bin, which NixOS lacks.
      # `fhs COMMAND` runs a command where they exist.
      fhs = pkgs.buildFHSEnv {
        name = "fhs";
        targetPkgs = each: [ python each.micromamba each.gcc each.binutils each.git each.util-linux each.zlib ];
        runScript = "env";
        dieWithParent = false; # Bazel's server outlives its client.
      };

      bazel = pkgs.writeShellScriptBin "bazel" ''
        if [ -e /lib64/ld-linux-x86-64.so.2 ] && [ ! -e /etc/NIXOS ]; then
          exec ${plainBazel}/bin/bazel "$@"
        fi
        exec ${fhs}/bin/fhs ${plainBazel}/bin/bazel "$@"
      '';
    in
    {
      devShells.x86_64-linux.default = pkgs.mkShellNoCC {
        packages = [ bazel fhs python pkgs.micromamba pkgs.ruff pkgs.clang-tools pkgs.actionlint ];
      };
    };
}
