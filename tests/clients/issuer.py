"""An OAuth 2 issuer on loopback: it signs tokens, and serves its keys over HTTPS."""

import base64
import datetime
import hmac
import http.server
import json
import pathlib
import ssl
import threading
import time

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

AUDIENCE = "mq"
EVERYTHING = "mq.configure:*/* mq.write:*/*/* mq.read:*/*/*"
PEM = serialization.Encoding.PEM


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def number(value, size=None):
    return value.to_bytes(size or (value.bit_length() + 7) // 8)


class Key:
    """A new key for `algorithm`. `jwk` is what checks its signatures."""

    def __init__(self, name, algorithm="RS256"):
        self.name, self.algorithm = name, algorithm
        if algorithm[:2] in ("RS", "PS"):
            self.private = rsa.generate_private_key(65537, 2048)
            public = self.private.public_key().public_numbers()
            parts = {"kty": "RSA", "n": encoded(number(public.n)), "e": encoded(number(public.e))}
        elif algorithm[:2] == "ES":
            bits = int(algorithm[2:])
            self.private = ec.generate_private_key(getattr(ec, f"SECP{bits}R1")())
            public = self.private.public_key().public_numbers()
            x, y = (encoded(number(part, bits // 8)) for part in (public.x, public.y))
            parts = {"kty": "EC", "crv": f"P-{bits}", "x": x, "y": y}
        elif algorithm == "EdDSA":
            self.private = ed25519.Ed25519PrivateKey.generate()
            parts = {"kty": "OKP", "crv": "Ed25519", "x": encoded(self.private.public_key().public_bytes_raw())}
        else:
            self.private = name.encode() * 32
            parts = {"kty": "oct", "k": encoded(self.private)}
        self.jwk = parts | {"kid": name, "alg": algorithm, "use": "sig"}

    def pem(self):
        return self.private.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def sign(self, message):
        family, bits = self.algorithm[:2], self.algorithm[2:]
        if family == "Ed":
            return self.private.sign(message)
        if family == "HS":
            return hmac.digest(self.private, message, f"sha{bits}")
        digest = getattr(hashes, f"SHA{bits}")()
        if family == "ES":
            parts = utils.decode_dss_signature(self.private.sign(message, ec.ECDSA(digest)))
            return b"".join(number(part, digest.digest_size) for part in parts)
        scheme = padding.PKCS1v15() if family == "RS" else padding.PSS(padding.MGF1(digest), digest.digest_size)
        return self.private.sign(message, scheme, digest)


def certificate(name, key, signer, extension):
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={it}") for it in (name, "authority"))
    builder = x509.CertificateBuilder(issuer, subject, key.private.public_key(), x509.random_serial_number())
    builder = builder.not_valid_before(now - day).not_valid_after(now + day).add_extension(extension, False)
    return builder.sign(signer.private, hashes.SHA256()).public_bytes(PEM)


class Issuer:
    """Publishes `keys`, or answers 503 while `is_down`. `ca_file` holds the authority that signed its certificate."""

    def __init__(self, folder):
        self.keys, self.is_down, self.fetches = [Key("first")], False, 0
        authority, own = Key("authority", "ES256"), Key("server", "ES256")
        self.ca_file, own_file = pathlib.Path(folder, "ca.pem"), pathlib.Path(folder, "issuer.pem")
        self.ca_file.write_bytes(certificate("authority", authority, authority, x509.BasicConstraints(True, None)))
        own_file.write_bytes(
            certificate("localhost", own, authority, x509.SubjectAlternativeName([x509.DNSName("localhost")]))
            + own.private.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        issuer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.fetches += self.path == "/keys"
                body = json.dumps(issuer.document(self.path)).encode()
                self.send_response(503 if issuer.is_down else 200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(own_file)
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"https://localhost:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def document(self, path):
        if self.is_down:
            return {}
        if path == "/keys":
            return {"keys": [key.jwk for key in self.keys]}
        return {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def token(self, key=None, header=(), seconds=600, **claims):
        """For `ann`, with every right and no tag. A claim that is None is left out."""
        key = key or self.keys[0]
        usual = {"iss": self.url, "aud": AUDIENCE, "sub": "ann", "scope": EVERYTHING, "exp": int(time.time() + seconds)}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        header = {"typ": "JWT", "alg": key.algorithm, "kid": key.name} | dict(header)
        message = ".".join(encoded(json.dumps(part).encode()) for part in (header, claims))
        return f"{message}.{'' if header['alg'] == 'none' else encoded(key.sign(message.encode()))}"
