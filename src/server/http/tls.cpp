#include "server/http/tls.h"

#include <boost/asio/ssl/context.hpp>
#include <openssl/err.h>
#include <openssl/pem.h>

#include "base/error.h"
#include "base/os/file.h"

namespace lockstep::server {
namespace {

// Of a client's certificates. It bounds what a handshake can make the server hold.
constexpr long kMaxChainBytes = 32 << 10;

void check_flags(const TlsOptions& options) {
  const bool checks_clients = options.cert_reqs != TlsOptions::kNoCertificate;
  if (options.cert_reqs < 0 || options.cert_reqs > TlsOptions::kRequiredCertificate) {
    fail<InvalidArgument>(
        "--ssl-cert-reqs must be 0 (no client certificates), 1 (optional) or 2 (required)");
  }
  if (options.certfile.empty() && (!options.keyfile.empty() || checks_clients))
    fail<InvalidArgument>("TLS needs the server's certificate in --ssl-certfile");
  if (checks_clients && options.ca_certs.empty())
    fail<InvalidArgument>("--ssl-cert-reqs {} needs --ssl-ca-certs", options.cert_reqs);
  if (!checks_clients && !options.ca_certs.empty())
    fail<InvalidArgument>("--ssl-ca-certs would check no client; add --ssl-cert-reqs 2");
}

/// It is read once, so it may be a pipe.
struct PemFile {
  PemFile(const char* given_by, const std::string& path)
      : name(fmt::format("{} {}", given_by, path)) {
    std::optional<std::string> content;
    try {
      content = read_file(path);
    } catch (const Error& error) {
      fail<InvalidArgument>("{}: {}", given_by, error.what());
    }
    if (!content) fail<InvalidArgument>("{} does not exist", name);
    text = std::move(*content);
  }

  /// Calls `use` with the content. `label` is how a block of that kind ends its first line.
  template <typename Use>
  void load(std::string_view what, std::string_view label, const Use& use) const try {
    if (text.find(fmt::format("{}-----", label)) == std::string::npos)
      fail<InvalidArgument>("{} holds no {} in PEM form", name, what);
    use(boost::asio::buffer(text));
  } catch (const boost::system::system_error& error) {
    fail<InvalidArgument>("the {} in {} cannot be used: {}", what, name, error.code().message());
  }

  std::string name;
  std::string text;
};

// The key comes first. A certificate of another key then drops it, and that has a message of ours.
void load_identity(TlsContext& context, const PemFile& certificate, const PemFile& key) {
  // Or OpenSSL would ask for the password on the terminal, and wait.
  if (key.text.find("ENCRYPTED PRIVATE KEY-----") != std::string::npos ||
      key.text.find("Proc-Type: 4,ENCRYPTED") != std::string::npos) {
    fail<InvalidArgument>("the key in {} is encrypted; decrypt it with `openssl pkey`", key.name);
  }
  key.load("private key", "PRIVATE KEY",
           [&](const auto& pem) { context.use_private_key(pem, TlsContext::pem); });
  certificate.load("certificate", "CERTIFICATE",
                   [&](const auto& pem) { context.use_certificate_chain(pem); });
  if (::SSL_CTX_check_private_key(context.native_handle()) == 1) return;
  ::ERR_clear_error();
  fail<InvalidArgument>("the key in {} does not belong to the first certificate in {}", key.name,
                        certificate.name);
}

void check_clients(TlsContext& context, const TlsOptions& options) {
  PemFile("--ssl-ca-certs", options.ca_certs)
      .load("certificate", "CERTIFICATE",
            [&](const auto& pem) { context.add_certificate_authority(pem); });
  const bool is_required = options.cert_reqs == TlsOptions::kRequiredCertificate;
  context.set_verify_mode(SSL_VERIFY_PEER | (is_required ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0));
  // Without a name, a client that resumes its session would be refused.
  constexpr unsigned char kName[] = "lockstep";
  ::SSL_CTX_set_session_id_context(context.native_handle(), kName, sizeof kName);
}

}  // namespace

std::shared_ptr<TlsContext> make_tls_context(const TlsOptions& options) {
  check_flags(options);
  if (options.certfile.empty()) return nullptr;
  auto context = std::make_shared<TlsContext>(TlsContext::tls_server);
  SSL_CTX* const native = context->native_handle();
  SSL_CTX_set_min_proto_version(native, TLS1_2_VERSION);
  SSL_CTX_set_max_cert_list(native, kMaxChainBytes);
  // A cache would be memory outside the clients' budget. Sessions resume by tickets instead.
  SSL_CTX_set_session_cache_mode(native, SSL_SESS_CACHE_OFF);
  context->set_options(SSL_OP_NO_RENEGOTIATION);

  const PemFile certificate("--ssl-certfile", options.certfile);
  load_identity(*context, certificate,
                options.keyfile.empty() ? certificate : PemFile("--ssl-keyfile", options.keyfile));
  if (options.cert_reqs != TlsOptions::kNoCertificate) check_clients(*context, options);
  return context;
}

}  // namespace lockstep::server
