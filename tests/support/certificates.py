"""Certificates for loopback, made by the openssl program."""

import subprocess


def openssl(folder, command):
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


def issue(folder, name, signer=None, is_authority=False):
    """Writes NAME.pem and NAME.key. Without a signer, it signs itself."""
    command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN={name}"
    command += f" -keyout {name}.key -out {name}.pem -days 2"
    if signer:
        command += f" -CA {signer}.pem -CAkey {signer}.key"
    if is_authority:
        command += " -addext keyUsage=critical,keyCertSign"
    else:
        command += " -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    openssl(folder, command)


def save_certificates(folder):
    """`root` signs `client`, and `server` by way of `middle`. chain.pem has the last two."""
    issue(folder, "root", is_authority=True)
    issue(folder, "middle", "root", is_authority=True)
    issue(folder, "server", "middle")
    issue(folder, "client", "root")
    issue(folder, "stranger")
    chain = (folder / "server.pem").read_text() + (folder / "middle.pem").read_text()
    (folder / "chain.pem").write_text(chain)
