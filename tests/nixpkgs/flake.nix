# Stands in for nixpkgs. It shows that our flake evaluates and what it asks for, not that those packages exist.
{
  outputs =
    { self }:
    let
      package = name: { inherit name; outPath = "/stand-in/${name}"; };
      named = names: builtins.listToAttrs (map (name: { inherit name; value = package name; }) names);
      plain = named [
        "actionlint" "binutils" "clang-tools" "gcc" "git" "jdk21_headless" "micromamba" "ruff" "util-linux" "zlib"
      ];
    in
    {
      legacyPackages.x86_64-linux = plain // {
        bazel_7 = package "bazel_7" // { version = "7"; };
        python3.withPackages =
          choose: package "python" // { inside = choose (named [ "build" "mypy" "pip" "pyelftools" "setuptools" ]); };
        writeShellScriptBin = name: text: package name // { inherit text; };
        buildFHSEnv =
          { name, targetPkgs, runScript, dieWithParent }: package name // { inside = targetPkgs plain; };
        mkShellNoCC =
          { packages }:
          derivation { name = "shell"; system = "x86_64-linux"; builder = "/bin/false"; }
          // {
            described = map (each: {
              inherit (each) name;
              text = each.text or "";
              inside = map (part: part.name) (each.inside or [ ]);
            }) packages;
          };
      };
    };
}
