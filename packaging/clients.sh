# `cargo xtask dist` runs this in an empty directory, with the tarball's tree at PREFIX.

# Neither format can hold a link, so the kernel's directory takes the link's name.
mkdir -p kernel/lib/chock/images
cp -RL "$PREFIX"/lib/chock/images/current-* kernel/lib/chock/images
cp -R "$PREFIX/share/doc/chock/guest-kernel" kernel/licences
mkdir licences
(cd "$PREFIX/share/doc/chock" && cp -R LICENSE THIRD-PARTY glibc "$OLDPWD/licences")

# The executable is static, so its wheel suits any Linux. Other systems get the client alone, for a server over ssh.
wheel() {
    (cd "$1" && "$PYTHON" -m hatchling build --target wheel --directory "$OUTPUT" >&2)
}
for_linux() {
    cat >"$1/hatch_build.py" <<END
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Tag(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data.update(pure_python=False, tag="py3-none-manylinux_2_17_$ARCHITECTURE.musllinux_1_1_$ARCHITECTURE")
END
    printf '\n[tool.hatch.build.targets.wheel]\nhooks.custom = {}\n%s\n' "$2" >>"$1/pyproject.toml"
    wheel "$1"
}
mkdir python
cp -R "$CLIENT/pyproject.toml" "$CLIENT/src" licences "$PREFIX/bin/chock" python
wheel python
for_linux python 'shared-scripts.chock = "chock"
extra-metadata.licences = "licences"'
printf '[project]\nname = "chock-sandbox-kernel"\nversion = "%s"\nlicense = "GPL-2.0-only"\n' "$VERSION" >kernel/pyproject.toml
# It has no module. With `bypass-selection`, hatchling would leave the data out too.
for_linux kernel 'only-include = ["nothing"]
shared-data.lib = "lib"
extra-metadata.licences = "licences"'

install -D "$PREFIX/bin/chock" "$TYPESCRIPT/bin/chock"
cp -R licences "$TYPESCRIPT"
printf '{"name": "chock-sandbox-kernel", "version": "%s", "license": "GPL-2.0-only", "files": ["lib", "licences"]}' \
    "$VERSION" >kernel/package.json
npm pack --silent --pack-destination "$OUTPUT" "$TYPESCRIPT" ./kernel >&2
