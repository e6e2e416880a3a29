//! The wheels and npm's tarballs: each client with the executable, and the guest kernel in a package of its own.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::VERSION;
use crate::process::Run;
use crate::workspace::Workspace;
use crate::{newcomer, nobody, sdk};

pub fn pack(workspace: &Workspace, prefix: &Path, output: &Path) -> Result<()> {
    let (typescript, work) = (sdk::built_typescript(workspace)?, tempfile::tempdir()?);
    let mut shell = Command::new("sh");
    shell.arg("-eu").arg(workspace.root.join("packaging/clients.sh")).current_dir(&work);
    shell.env("PREFIX", prefix).env("OUTPUT", output).env("VERSION", VERSION).env("TYPESCRIPT", typescript.path());
    shell
        .env("ARCHITECTURE", workspace.architecture.name())
        .env("PYTHON", sdk::python(workspace)?)
        .env("CLIENT", workspace.root.join("sdk/python"))
        .run()
}

/// Installs each as a new user, and runs the README's examples.
pub fn try_out(workspace: &Workspace, packages: &Path) -> Result<()> {
    let copy = nobody::open_directory()?;
    let gather = r#"cp *.whl *.tgz "$1"; sed -n '/^```python/,/^```$/{/```/!p}' "$2" >"$1/example.py"
        sed -n '/^```js$/,/^```$/{/```/!p}' "$3" >"$1/example.mjs"; chmod -R a+rX "$1""#;
    let pages = ["README.md", "docs/clients.md"].map(|page| workspace.root.join(page));
    Command::new("sh").args(["-ec", gather, "sh"]).arg(copy.path()).args(pages).current_dir(packages).run()?;
    let script = r#"printf 'test:\n\t@echo passed\n' >Makefile; cd ..; cp "$PREFIX"/example.* .
        python3 -m venv venv; venv/bin/pip install --quiet --no-index --find-links "$PREFIX" 'chock-sandbox[kernel]'
        npm install --silent --offline --no-audit --no-fund "$PREFIX"/*.tgz; cd project
        ../venv/bin/python ../example.py | grep passed; node ../example.mjs | grep passed
        for chock in ../venv/bin/chock ../node_modules/.bin/chock; do $chock doctor | grep 'guest image.*Linux 6.12'; done"#;
    newcomer::run_on_the_host(workspace, copy.path(), script)
}
